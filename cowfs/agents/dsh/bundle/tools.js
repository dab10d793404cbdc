// The tools of `cowfs mcp`, as DSH's own, so that each call is known to come from its conversation.
import { describe } from "./text.js";
import { Workspace, installed } from "./workspace.js";

export const TOOL_PREFIX = "cowfs_";

export function registerTools(ctx, recorder) {
  for (const { name, description, inputSchema } of installed().tools) {
    ctx.tools.register({
      name: TOOL_PREFIX + name,
      description,
      parameters: inputSchema,
      output: { schema: { type: "string" }, render: (_, text) => [{ type: "text", text }] },
      async execute(given, { agent }) {
        const { cwd, session } = recorder.placeOf(agent);
        const { text, is_error } = await Workspace.holding(cwd)
          .then((workspace) => workspace.call("tool", { name, arguments: given, session }))
          .catch((error) => ({ text: describe(error), is_error: true }));
        // DSH puts "Error: " before the message.
        if (is_error) throw new Error(text.replace(/^error: /, ""));
        return text;
      },
    });
  }
}
