"""The SDK. `Sandbox` and `AsyncSandbox` are two ways to wait for the same operations on one background loop."""
