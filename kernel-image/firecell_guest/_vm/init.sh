#!/bin/sh
[ $$ = 1 ] || exit 1
export PYTHONPATH=/opt/firecell LANG=C.UTF-8
cd /opt/firecell
exec /opt/python/bin/python -s -m firecell_guest._vm.init
