# Debian's launcher reads this. A sandbox forbids the namespaces that Chromium's own sandbox is made of.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox --disable-gpu --no-first-run"
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-background-networking --disable-domain-reliability --disable-sync"
# Some components ask for their updates in spite of the first.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-component-update --component-updater=url-source=about:blank"
# As for any other client, the sandbox's proxy decides whether a loopback address is the sandbox's or the host's.
if [ -n "$http_proxy" ]; then
    CHROMIUM_FLAGS="$CHROMIUM_FLAGS --proxy-server=$http_proxy --proxy-bypass-list=<-loopback>,$(echo "$no_proxy" | tr -d ' ')"
fi
