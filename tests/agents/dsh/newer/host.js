// Takes the place of the plugin's index.js, and shows it the pinned DSH with the API of DSH 0.1.5. Once the
// file `upgraded` is beside this one, it shows that of 0.1.7 to 0.2, with the log's events renumbered.
// Whatever those releases dropped is missing or throws.
import { existsSync, readFileSync } from "node:fs";
import { text } from "node:stream/consumers";

import * as plugin from "./plugin.js";

const isUpgraded = () => existsSync(new URL("upgraded", import.meta.url));
const REAL = Symbol("real");

/** `real`, with the properties of `changed` in place of its own. */
const altered = (real, changed) =>
  new Proxy(changed, {
    get(_, name) {
      if (name === REAL) return real;
      if (Object.hasOwn(changed, name)) return changed[name];
      return typeof real[name] === "function" ? real[name].bind(real) : real[name];
    },
  });

function newerEvent(event) {
  const { start: startSeq, end: endSeq, op } = event.surfaceOp ?? {};
  if (op) event = { ...event, surfaceOp: { op, startSeq, endSeq } };
  if (event.data?.source?.kind !== "plugin" || !isUpgraded()) return event;
  const { plugin: name, ...source } = event.data.source;
  const kind = name === "compact" ? "compact-checkpoint" : `plugin:${name}`;
  return { ...event, data: { ...event.data, source: { ...source, kind } } };
}

const newerSession = (session) =>
  altered(session, {
    events: undefined,
    header: { ...session.header, version: isUpgraded() ? 4 : 3 },
    seq: session.seq + (isUpgraded() ? 0 : 1000),
    snapshotEvents: () => session.events.map(newerEvent),
    append(type, data, options) {
      if (!options) return session.append(type, data);
      const { op, startSeq: start, endSeq: end } = options.surfaceOp;
      return session.append(type, data, { ...options, surfaceOp: { op, start, end } });
    },
  });

const newerAgent = (agent) => agent && altered(agent, { session: newerSession(agent.session) });
const withNewerAgent = (listener) => (payload, next) =>
  listener(altered(payload, { agent: newerAgent(payload.agent) }), next);

const newerConnection = (ctx) => ({
  rpc: {
    handle() {
      throw new Error('cannot get property "webServer" without inject');
    },
  },
  fetch: {
    register({ path, methods, fetch }) {
      async function handler(incoming, outgoing) {
        if (!methods.includes(incoming.method)) return outgoing.writeHead(404).end();
        const body = await text(incoming);
        const response = await fetch(new Request(`http://127.0.0.1${path}`, { method: "POST", body }));
        outgoing.writeHead(response.status).end(await response.text());
      }
      ctx.webServer.register({ kind: "exact", path, handler });
    },
  },
});

const newerContext = (ctx) =>
  altered(ctx, {
    on: (name, listener) => name !== "agent/session-start" && ctx.on(name, withNewerAgent(listener)),
    inject: (services, start) => ctx.inject(services, (scope) => start(newerContext(scope))),
    get(name) {
      if (name === "sessions") return { flush: (session) => ctx.get(name).flush(session[REAL]) };
      if (name === "tokenMeter") return { measure: (session) => ctx.get(name).measure(session[REAL]) };
      return ctx.get(name);
    },
    get agents() {
      return { get: (id) => newerAgent(ctx.agents.get(id)) };
    },
    get commands() {
      return {
        register: (command) => ctx.commands.register({ ...command, handler: withNewerAgent(command.handler) }),
        find: (agent, name) => ctx.commands.find(agent[REAL], name),
      };
    },
    connection: newerConnection(ctx),
  });

export function apply(ctx) {
  const { version } = JSON.parse(readFileSync(new URL("package.json", import.meta.url)));
  if (!version) throw new Error("a plugin whose package.json has no version fails every request to the model");
  plugin.apply(newerContext(ctx));
}
