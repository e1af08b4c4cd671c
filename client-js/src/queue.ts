/** Sends exposures and rewards in the background until the service has answered. Each counts once, however often it is sent. */
import type { Json, Outcome } from "./messages.js";
import { isProblem, isSilence, type Log, type Problem } from "./problems.js";
import { inBackground, inPage } from "./runtime.js";
import { inBatches, sendBatch, type Transport } from "./transport.js";

const GATHER_MS = 50;
const LONGEST_WAIT_MS = 5000;

interface Reward {
  body: Json;
  /** By our clock, the time to send as `occurred_at`, unless the body has one. */
  at: number;
  /** Shared by the rewards of one call: how many are not known to lack the metric. It is a mistake only if all do. */
  group: { size: number };
}

/** An exposure is its decision's id, so a repeat takes no room. */
export type Queued = Reward | string;

export const isExposure = (item: Queued): item is string => typeof item === "string";

export interface Queue {
  add: (item: Queued) => void;
  /** Returns whether all that was queued before the call has been answered in time. The rest stays queued. */
  flush: () => Promise<boolean>;
  close: () => Promise<void>;
}

/** What each queue that holds something does as the page or process ends. An idle one is not here, and so can be collected. */
const atTheEnd = new Set<(event: string) => void>();
let isListening = false;

function listenForTheEnd(): void {
  if (isListening) return;
  isListening = true;
  const { process } = globalThis as { process?: { on?: (event: string, listener: () => void) => void } };
  // A phone may discard a hidden page without `pagehide`.
  for (const event of inPage() ? ["visibilitychange", "pagehide"] : ["beforeExit", "exit"]) {
    const listener = () => atTheEnd.forEach((act) => act(event));
    if (inPage()) addEventListener(event, listener);
    else process?.on?.(event, listener);
  }
}

export function createQueue({ post, dateOf }: Transport, size: number, timeoutMs: number, log: Log): Queue {
  const items = new Set<Queued>();
  const onTheirWay = new Set<Queued>();
  let overflow = 0;
  let backoffMs = 0;

  const logDropped = (count: number, detail = "the queue is full.") => count > 0 && log(`dropped ${count} of the queued rewards and exposures`, { detail });

  const dropAll = () => {
    logDropped(items.size, "the service did not answer in time.");
    items.clear();
  };

  /** Exposures come first. A reward by user waits for them, since it counts only once its decision is a trial. */
  function* batches() {
    const all = [...items];
    yield* inBatches(all.filter(isExposure));
    const isHeld = all.some((item) => isExposure(item) && items.has(item));
    yield* inBatches(all.filter((item) => !isExposure(item) && (item.body.decision_id || !isHeld)));
  }

  /** Sends those of the items that are not on their way. Returns the problems of those that are kept for another try. */
  const send = async (batch: Queued[], signal = AbortSignal.timeout(timeoutMs)) => {
    const sent = batch.filter((item) => items.has(item) && !onTheirWay.has(item) && onTheirWay.add(item));
    if (!sent.length) return [];
    const bodies = sent.map((item) => (isExposure(item) ? { decision_id: item } : { occurred_at: dateOf(item.at), ...item.body }));
    const results = await sendBatch<Outcome>((body) => post(isExposure(sent[0]!) ? "/expose/batch" : "/reward/batch", body, signal), bodies, "status");
    const refusals = new Map<string, number>();
    const kept = results.filter((result, index): result is Problem => {
      const item = sent[index]!;
      onTheirWay.delete(item);
      if (isProblem(result) && result.isTemporary) return true;
      items.delete(item);
      const refusal = isProblem(result) ? result : result.results?.find((each) => each.error)?.error;
      if (refusal && !(refusal.field === "metric" && --(item as Reward).group.size)) {
        refusals.set(refusal.detail, (refusals.get(refusal.detail) ?? 0) + 1);
      }
      return false;
    });
    refusals.forEach(logDropped);
    return kept;
  };

  /** Tries each item once, and returns how long to wait before the next round. */
  const round = async (signal?: AbortSignal) => {
    // Nothing overtakes a call that is unanswered. One experiment's trouble holds up no other.
    if (onTheirWay.size) return GATHER_MS;
    let failure;
    for (const batch of batches()) {
      const problems = await send(batch, signal);
      failure ??= problems[0];
      if (problems.some(isSilence)) break;
    }
    if (failure && !backoffMs) log("keeping the queued rewards and exposures", failure);
    logDropped(overflow - 1);
    overflow = 0;
    backoffMs = failure ? Math.min(2 * (backoffMs || GATHER_MS), LONGEST_WAIT_MS) : 0;
    return failure ? failure.retryAfterMs + (backoffMs * (1 + Math.random())) / 2 : GATHER_MS;
  };

  const run = async () => {
    atTheEnd.add(onEnd);
    listenForTheEnd();
    for (let waitMs = GATHER_MS; items.size; waitMs = await round()) await new Promise<void>((resolve) => inBackground(resolve, waitMs));
    atTheEnd.delete(onEnd);
  };

  const add = (item: Queued) => {
    if (items.size >= size && !items.has(item)) {
      // The first is logged at once, and the rest together after each round.
      if (!overflow++) logDropped(1);
      return;
    }
    items.add(item);
    if (!atTheEnd.has(onEnd)) void run();
    // A hidden page may be closing, and run no more timers.
    if (inPage() && document.hidden) void send([item]);
  };

  // It makes its own rounds, since an edge runtime ends a request's timers with the request.
  const flush = async () => {
    const earlier = [...items];
    const isDone = () => !earlier.some((item) => items.has(item));
    const signal = AbortSignal.timeout(timeoutMs);
    while (!isDone() && !signal.aborted) {
      const waitMs = await round(signal);
      if (!isDone()) await new Promise((resolve) => setTimeout(resolve, Math.min(waitMs, timeoutMs / 10)));
    }
    return isDone();
  };

  const close = async () => {
    if (!(await flush())) dropAll();
  };

  const onEnd = (event: string) => {
    // A page that is closing cannot wait for a reply, so every request starts now.
    if (inPage()) for (const batch of batches()) void send(batch);
    else if (event === "exit") dropAll();
    else void close();
  };

  return { add, flush, close };
}
