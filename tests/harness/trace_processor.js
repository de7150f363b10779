// Runs Perfetto's WebAssembly engine, which expects a browser's worker, on stdin and stdout.
const fs = require("fs");
// Node would print the line at fault, which is the whole engine.
process.on("uncaughtException", (error) => {
  console.error(error.stack);
  process.exit(1);
});
const [folder] = process.argv.slice(2);
const location = { href: `file://${folder}/engine_bundle.js` };
const self = { location };
class XMLHttpRequest {
  open(method, url) {
    this.response = fs.readFileSync(`${folder}/${url.split("/").pop()}`);
  }
  send() {}
}
const source = fs.readFileSync(`${folder}/engine_bundle.js`, "utf8");
const quiet = { log: console.error, warn: console.error, error: console.error };
new Function("self", "WorkerGlobalScope", "process", "XMLHttpRequest", "console", source)(
  self, class {}, undefined, XMLHttpRequest, quiet);

// Node runs out of work once the engine has loaded.
process.once("beforeExit", () => {
  const port = { postMessage: (bytes) => process.stdout.write(bytes) };
  self.onmessage({ data: port });
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
});
