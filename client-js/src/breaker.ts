/** Ends the waiting for a service that does not answer. No page pays for finding out that it is back: a probe does. */
import { isSilence, type Log, type Problem } from "./problems.js";
import { inBackground, type Slot } from "./runtime.js";

const FAILURES_TO_OPEN = 3;
const PROBE_EVERY_MS = 1000;
const IDLE_MS = 60_000;

export interface Breaker {
  isOpen(): boolean;
  record(result: unknown): void;
}

export function createBreaker([stored, save]: Slot<number>, timeoutMs: number, probe: () => Promise<unknown>, log: Log): Breaker {
  let [failures = 0, openUntil = 0] = stored;
  let usedAt = 0;
  let isProbing = false;

  const set = (count: number) => {
    failures = count;
    // It stays open only while probes fail. Where timers are suspended, as between a function's invocations, it lapses.
    openUntil = count < FAILURES_TO_OPEN ? 0 : Date.now() + timeoutMs + 3 * PROBE_EVERY_MS;
    save([failures, openUntil]);
    watch();
  };

  const watch = () => {
    if (isProbing || Date.now() >= Math.min(openUntil, usedAt + IDLE_MS)) return;
    isProbing = true;
    inBackground(() => {
      void probe().then((result) => {
        isProbing = false;
        // A probe is less work than a decision, so one more failure opens it again.
        if (openUntil) set(isSilence(result) ? FAILURES_TO_OPEN : FAILURES_TO_OPEN - 1);
      });
    }, PROBE_EVERY_MS);
  };

  return {
    isOpen() {
      usedAt = Date.now();
      watch();
      return usedAt < openUntil;
    },
    record(result) {
      set(isSilence(result) ? failures + 1 : 0);
      if (failures === FAILURES_TO_OPEN) log("not waiting for the service", result as Problem);
    },
  };
}
