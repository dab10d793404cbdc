// Registers /undo and /rewind, each under another name where its own is taken.
import { rewind } from "./rewind.js";
import { describe } from "./text.js";
import { undo } from "./undo.js";

const COMMANDS = {
  undo: {
    run: undo,
    description: "Take back the agent's file changes",
    hint: "[list | preview | N | steps N | file PATH | redo | help]",
  },
  rewind: {
    run: rewind,
    description: "Go back to before one of your messages, files included",
    hint: "[N | plan N | conversation N | help]",
  },
};

export class Commands {
  names = {};
  #ctx;
  #recorder;

  constructor(recorder) {
    this.#recorder = recorder;
  }

  async register(ctx) {
    this.#ctx = ctx;
    // A second registration of a name throws, and in another plugin that would stop DSH from booting.
    await ctx.get("loader")?.await();
    for (const [kind, { run, description, hint }] of Object.entries(COMMANDS)) {
      const handler = ({ agent, rawInput }) =>
        run({ ...this.invocation(agent, kind), line: rawInput }).catch((error) => ({
          kind: "error",
          text: this.describe(error),
        }));
      const claim = (name) => {
        ctx.commands.register({ name, description, input: { hint }, handler });
        this.names[kind] = `/${name}`;
      };
      try {
        claim(kind);
      } catch {
        claim(`cowfs-${kind}`);
      }
      // An agent's preset can hide a command behind one of its own.
      ctx.on("agent/created", ({ agent }) => {
        if (this.names[kind] === `/${kind}` && ctx.commands.find(agent, kind)?.handler !== handler)
          claim(`cowfs-${kind}`);
      });
    }
  }

  /** Collects what a command needs to know, whether it was typed or a button is previewing it. */
  invocation(agent, kind) {
    return {
      agent,
      ...this.#recorder.placeOf(agent),
      isWorking: this.#recorder.isWorking(agent),
      name: this.names[kind],
      undoName: this.names.undo,
      services: { tokenMeter: this.#ctx.get("tokenMeter"), sessions: this.#ctx.get("sessions") },
    };
  }

  describe(error) {
    return describe(error).replace(/`cowfs mount`( there)?/, `\`${this.names.undo} mount\``);
  }
}
