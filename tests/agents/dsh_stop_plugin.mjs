// A dsh plugin that sends a stop message while the check is running, through dsh's steering API.
import { existsSync, writeFileSync } from "node:fs";

export const inject = ["agents"];

export function apply(ctx) {
  const pollTimer = setInterval(() => {
    if (!existsSync("checking")) return;
    clearInterval(pollTimer);
    const content = [{ type: "text", text: process.env.STOP }];
    ctx.agents.roots()[0].steer({ id: crypto.randomUUID(), role: "user", source: { kind: "user" }, content });
    writeFileSync("stop-was-sent", "");
  }, 50);
}
