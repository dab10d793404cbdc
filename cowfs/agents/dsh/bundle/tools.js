// The tools of `cowfs mcp`, as DSH's own, so that each call is known to come from its conversation.
import { execFile } from "node:child_process";
import { promisify } from "node:util";

import { describe } from "./text.js";
import { Workspace, installed } from "./workspace.js";

export const TOOL_PREFIX = "cowfs_";

/** Runs `bisect` in a child of DSH, because the daemon never runs a command for a model. */
async function bisect(cwd, given, signal) {
  const [program, ...words] = installed().command;
  const running = promisify(execFile)(program, [...words, "-C", cwd, "mcp", "--call", "bisect"], {
    cwd: "/",
    signal,
  });
  running.child.stdin.on("error", () => {}).end(JSON.stringify(given ?? {}));
  return JSON.parse((await running).stdout);
}

export function registerTools(ctx, recorder) {
  // Its command runs outside DSH's sandbox. Where nobody can be asked, DSH denies the call.
  ctx.on("tools/pre-execute", async (call, next) => {
    const decision = await next();
    if (call.name !== `${TOOL_PREFIX}bisect` || decision.kind === "deny") return decision;
    const command = JSON.stringify(call.arguments?.command ?? "");
    return { kind: "ask", reason: `Run ${command} in earlier states of the workspace, outside the sandbox` };
  });
  for (const { name, description, inputSchema } of installed().tools) {
    ctx.tools.register({
      name: TOOL_PREFIX + name,
      description,
      parameters: inputSchema,
      output: { schema: { type: "string" }, render: (_, text) => [{ type: "text", text }] },
      async execute(given, { agent, signal }) {
        const { cwd, session } = recorder.placeOf(agent);
        const { text, is_error } = await Workspace.holding(cwd)
          .then((workspace) =>
            name === "bisect"
              ? bisect(cwd, given, signal)
              : workspace.call("tool", { name, arguments: given, session }),
          )
          .catch((error) => ({ text: describe(error), is_error: true }));
        // DSH puts "Error: " before the message.
        if (is_error) throw new Error(text.replace(/^error: /, ""));
        return text;
      },
    });
  }
}
