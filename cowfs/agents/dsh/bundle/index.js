// The plugin's entry point in DSH's process. DSH refuses to boot if a plugin throws or waits for a missing
// service, and exits on an unhandled rejection. So this plugin requires no service, and the failure of one
// part is contained.
import { Commands } from "./commands.js";
import { serveBrowser } from "./gui.js";
import { Recorder } from "./recorder.js";
import { contained } from "./text.js";
import { registerTools } from "./tools.js";

export const name = "cowfs";

export function apply(ctx) {
  const recorder = new Recorder();
  const commands = new Commands(recorder);
  const using = (services, part, start) =>
    ctx.inject(services, (scope) => void contained(`cannot add ${part}`, () => start(scope)));

  contained("cannot mark turns", () => recorder.listen(ctx));
  using(["tools"], "the model's tools", (scope) => registerTools(scope, recorder));
  using(["commands"], "the commands", (scope) => commands.register(scope));
  using(["connection", "webServer", "agents"], "the buttons", (scope) =>
    serveBrowser(scope, commands, recorder),
  );
}
