"""The private names of IPython, ipykernel, ipywidgets and Tornado that firecell overrides or uses.

An override of a name that has gone would be dead code and raise nothing. Run this before widening a version's bound.
"""

import inspect
import pkgutil
import re
import typing

import pytest

pytestmark = pytest.mark.on_newest_python

OVERRIDES = {
    "firecell_gateway._jupyter.channels:_Protocol": "_handle_message",
    "firecell_guest._kernel.app:_App": "",
    "firecell_guest._kernel.clients:Publisher": "",
    "firecell_guest._kernel.iopub:OutputThread": "_run_event_pipe_gc _setup_event_pipe _setup_pipe_in _setup_pipe_out",
    "firecell_guest._kernel.kernel:ForkableKernel": "",
    "firecell_guest._kernel.shell:Shell": "_format_exception_for_storage _showtraceback _tee",
    "firecell_guest._kernel.streams:DescriptorStream": "_flush",
    "firecell_guest._results.formatter:ResultFormatter": "",
}
USED = {
    "IPython.core.compilerop:CachingCompiler": "_filename_map",
    "IPython.core.history:HistoryManager": "_i _i00 _ii",
    "IPython.extensions.autoreload:AutoreloadMagics": "_reloader",
    "ipykernel.iostream:IOPubThread": "_events _handle_pipe_msg _pipe_in _pipe_uuid",
    "ipykernel.iostream:OutStream": "_buffer_lock _buffers _flush_pending _io_loop _is_master_process _master_pid",
    "ipykernel.ipkernel:IPythonKernel": "_execute_sleep _publish_status _restore_input _stderr _stdout",
    "ipykernel.kernelapp:IPKernelApp": "_bind_socket",
    "ipykernel.subshell_manager:SubshellManager": (
        "_cache _context _on_recv_callback _send_on_shell_channel _shell_channel_io_loop _shell_channel_to_main"
    ),
    "ipykernel.utils": "_async_in_context",
    "ipykernel.zmqshell:ZMQInteractiveShell": "_parent_header",
    "ipywidgets.widgets.widget": "_instances",
    "ipywidgets:Button": "_click_handlers",
    "traitlets:HasTraits": "_trait_notifiers _trait_values _traits",
    "zmq.eventloop.zmqstream:ZMQStream": "_handle_events _recv_callback",
    "zmq:Context": "_sockets",
}


@pytest.mark.parametrize("ours", OVERRIDES)
def test_each_private_method_that_is_overridden_is_still_there_and_called_alike(ours):
    subclass = pkgutil.resolve_name(ours)
    base = subclass.__base__
    methods = {name for name, value in vars(subclass).items() if re.match("_[a-z]", name) and inspect.isfunction(value)}
    assert sorted(name for name in methods if hasattr(base, name)) == OVERRIDES[ours].split()
    for name in OVERRIDES[ours].split():
        inspect.signature(getattr(subclass, name)).bind(*inspect.signature(getattr(base, name)).parameters)
        assert re.search(rf"self\.{name}\b", source_of(base))


@pytest.mark.parametrize("theirs", USED)
def test_each_private_name_that_is_used_is_still_there(theirs):
    owner = pkgutil.resolve_name(theirs)
    source = source_of(owner)
    assert [
        name for name in USED[theirs].split() if not (hasattr(owner, name) or re.search(rf"\.{name}\b", source))
    ] == []


def source_of(owner):
    """Return a module's source, or that of a class and its bases, which shows what its instances have."""
    parts = {*owner.__mro__} - {typing.Generic} if inspect.isclass(owner) else [owner]
    return "".join(inspect.getsource(part) for part in parts if inspect.getmodule(part).__spec__.origin.endswith(".py"))
