"""What every protocol's routes share: authentication, request handling, WebSockets and reporting."""
