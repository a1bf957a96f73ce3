# Debian's launcher reads this. A sandbox forbids the namespaces that Chromium's own sandbox is made of.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox --disable-gpu"
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-background-networking --disable-component-update --disable-sync --no-pings"
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-domain-reliability --no-first-run"
# As for any other client, the sandbox's proxy decides whether a loopback address is the sandbox's or the host's.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --proxy-bypass-list=<-loopback>"
