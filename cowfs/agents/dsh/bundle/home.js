// Says where DSH keeps what it writes by itself. Its home may lie inside the workspace, and an undo that
// rewound a session's log would corrupt the conversation.
import { realpath } from "node:fs/promises";
import { homedir } from "node:os";
import { join, resolve } from "node:path";

const WRITTEN_BY_DSH = [
  ...["sessions", "storages", "attachments", "logs", "cache"],
  ...[".credentials.yaml", ".anonymous-user-id"],
];

const given = process.env.DSH_HOME?.trim() ? process.env.DSH_HOME : "~/.dsh";
const HOME = resolve(given.replace(/^~(?=\/|$)/, homedir));

export async function ownLogs() {
  const home = await realpath(HOME).catch(() => HOME);
  const paths = WRITTEN_BY_DSH.map((name) => join(home, name));
  return Promise.all(paths.map((path) => realpath(path).catch(() => path)));
}
