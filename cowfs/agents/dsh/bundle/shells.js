// Finds and moves the shells that DSH started before the mount. Their current directory lies underneath it,
// where changes are not recorded. DSH's minimal mode keeps one such shell for a whole conversation.
import { readFile, readdir, readlink, stat } from "node:fs/promises";

import { isWithin } from "./workspace.js";

/** Ends the key of a step that ran while such a shell existed, so that the history remembers the gap. */
export const UNDERNEATH = ":underneath";

/** Keeps OLDPWD, so that the model's next `cd -` goes where it expects. */
const REENTER = 'cowfs_old=${OLDPWD-}; builtin cd -- "$PWD"; OLDPWD=$cowfs_old; unset cowfs_old';

// Any process may exit while it is being examined.
const read = (path) => readFile(path, "utf8").catch(() => "");

async function descendantsOf(pid) {
  const threads = await readdir(`/proc/${pid}/task`).catch(() => []);
  const lists = await Promise.all(threads.map((thread) => read(`/proc/${pid}/task/${thread}/children`)));
  const children = lists.join(" ").split(" ").filter(Boolean);
  return [...children, ...(await Promise.all(children.map(descendantsOf))).flat()];
}

async function isShellUnderneath(pid, root, sessionId) {
  if ((await read(`/proc/${pid}/comm`)).trim() !== "bash") return false;
  const variables = (await read(`/proc/${pid}/environ`)).split("\0");
  const owner = variables.find((each) => each.startsWith("DSH_SESSION_ID="));
  if (owner && owner !== `DSH_SESSION_ID=${sessionId}`) return false;
  const cwd = `/proc/${pid}/cwd`;
  const [path, here, mount] = await Promise.all([readlink(cwd), stat(cwd), stat(root)]);
  if (!isWithin(path, root) || here.dev === mount.dev) return false;
  // Another filesystem may be mounted inside the workspace.
  return here.dev !== (await stat(path).catch(() => mount)).dev;
}

/** Has the shell that DSH keeps for `call`'s agent, if it keeps one, look up its current directory again. */
export async function moveShellIntoMount(tools, call) {
  const tool = tools.get(call.name, call.agent);
  // The tool that starts a new shell for each command takes further parameters.
  if (Object.keys(tool.parameters.properties).join() !== "command") return;
  await tool.execute({ command: REENTER }, call);
}

export async function hasShellUnderneath({ root }, sessionId) {
  const pids = await descendantsOf(process.pid);
  const found = await Promise.all(pids.map((pid) => isShellUnderneath(pid, root, sessionId).catch(() => false)));
  return found.includes(true);
}
