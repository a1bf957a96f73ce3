// Runs in each new Deno kernel.
globalThis.require ??= process.getBuiltinModule("node:module").createRequire(process.cwd() + "/");

// The kernel passes on only what goes through `console`.
for (const stream of [process.stdout, process.stderr]) {
  const decoder = new TextDecoder();
  stream.write = (chunk, ...more) => {
    const text = typeof chunk === "string" ? chunk : decoder.decode(chunk, { stream: true });
    Deno[Deno.internal].core.print(text, stream === process.stderr);
    more.find((one) => typeof one === "function")?.();
    return true;
  };
}

// An error outside any cell's own code would go unseen, and would stall the cell that is waiting.
for (const kind of ["error", "unhandledrejection"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    console.error("Uncaught", kind === "error" ? event.error : event.reason);
  });
}
