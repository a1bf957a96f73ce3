// Runs in each new Deno kernel.
{
  globalThis.require ??= process.getBuiltinModule("node:module").createRequire(process.cwd() + "/");

  // The kernel's own capture drops text, or sends it after the cell's end. The process's pipes do neither.
  const [out, err] = ["stdout", "stderr"].map((name, place) => {
    const pipe = Deno.openSync(`/proc/self/fd/${place + 1}`, { write: true });
    const write = (chunk) => {
      const bytes = typeof chunk === "string" ? new TextEncoder().encode(chunk) : chunk;
      for (let sent = 0; sent < bytes.length;) sent += pipe.writeSync(bytes.subarray(sent));
      return bytes.length;
    };
    Deno[name].writeSync = write;
    Deno[name].write = async (chunk) => write(chunk);
    process[name].write = (chunk, ...more) => {
      write(chunk);
      more.find((one) => typeof one === "function")?.();
      return true;
    };
    return write;
  });
  globalThis.console = new Deno[Deno.internal].Console((text, level) => (level > 1 ? err : out)(text));

  // An error outside any cell's own code would go unseen, and would stall the cell that is waiting.
  for (const kind of ["error", "unhandledrejection"]) {
    addEventListener(kind, (event) => {
      event.preventDefault();
      console.error("Uncaught", kind === "error" ? event.error : event.reason);
    });
  }
}
