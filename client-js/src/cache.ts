/** The last decision that each visitor got in each experiment. It is read only when the service cannot give theirs. */
import { type ChooseRequest, type Decision, isDrawn } from "./messages.js";
import type { Problem } from "./problems.js";
import type { Slot } from "./runtime.js";

/** Takes note of the result of a call. Returns the visitor's earlier decision, if that is to be served in its place. */
export type Cache = (request: ChooseRequest, result: Decision | Problem) => Decision | undefined;

export function createCache([stored, save]: Slot<[string, Decision]>, size: number): Cache {
  const decisions = new Map(stored.filter(Array.isArray));
  /** The experiments that were paused or concluded when last heard of, whoever asked. */
  const stopped = new Set<string>();

  return ({ experiment, eligible, force, user_id, anonymous_id }, result) => {
    const { reason, still_served, isTemporary } = result as Partial<Decision & Problem>;
    if (isDrawn(result as Decision)) stopped.delete(experiment);
    if (["paused", "winner"].includes(reason!)) stopped.add(experiment);
    const ids = [user_id, anonymous_id].filter((id) => id != null);
    // Other kinds of value may look alike as text.
    if (!ids.length || force != null || !ids.every((id) => typeof id === "string" || Number.isInteger(id))) return;
    // Both ids are in the key: many people may share a device, or an account such as "guest".
    const key = JSON.stringify([experiment, ...ids].map(String));
    const earlier = decisions.get(key);
    const isAmong = (names?: string[] | null) => !names || [earlier!.variant, earlier!.rival ?? earlier!.variant].every((name) => names.includes?.(name));
    if (isTemporary || reason === "fallback") {
      if (!earlier || (isDrawn(earlier) ? stopped.has(experiment) : !isTemporary) || !isAmong(eligible)) return;
      // A copy, here and below, so that no caller can change a payload in the cache.
      if (isAmong(still_served)) return { ...structuredClone(earlier), counted: false, reason: earlier.reason === "policy" ? "sticky" : earlier.reason };
    }
    decisions.delete(key);
    if (reason && reason !== "fallback") decisions.set(key, structuredClone(result as Decision));
    // A tenth at a time, since finding a Map's first entry steps over all the deleted ones.
    if (decisions.size > size) [...decisions.keys()].slice(0, 1 + size / 10).forEach((old) => decisions.delete(old));
    save(decisions);
    return;
  };
}
