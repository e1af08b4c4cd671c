/** OpenFeature providers. A flag is an experiment, and `track()` is a reward to the metric of that name. */
import type { ErrorCode, EvaluationContext, JsonValue, ResolutionDetails, TrackingEventDetails } from "@openfeature/core";
import type { Client } from "./client.js";
import { type ChooseOptions, type Decision, isDrawn, type RewardOptions } from "./messages.js";
import { inBackground, inPage, randomId, whenVisible } from "./runtime.js";

const REFRESH_MS = 60_000;
const ERROR_CODES: Record<string, `${ErrorCode}`> = { unknown_experiment: "FLAG_NOT_FOUND", invalid_field: "INVALID_CONTEXT" };

export interface ProviderOptions {
  /** The experiments that have segments, and so are sent the context's `segment`. */
  segmented?: readonly string[];
}

export interface WebProviderOptions extends ProviderOptions {
  /** The experiments that the site evaluates or tracks. They are fetched together, before any is evaluated. */
  experiments: readonly string[];
}

function idsOf({ targetingKey, anonymous_id: device }: EvaluationContext): Pick<ChooseOptions, "userId" | "anonymousId"> {
  return { userId: targetingKey || undefined, anonymousId: typeof device === "string" || typeof device === "number" ? device : undefined };
}

/** The decision is deferred, so that a flag whose value goes unused is no trial. */
function question(flag: string, context: EvaluationContext, { segmented }: ProviderOptions): ChooseOptions {
  const segment = segmented?.includes(flag) && typeof context.segment === "string" ? context.segment : undefined;
  return { ...idsOf(context), segment, context, defer: true, default: "" };
}

/** Each `track()` is an event of its own, unless it has an `event_id`. */
function rewardOf(metric: string, { value, event_id: id }: TrackingEventDetails = {}): RewardOptions {
  return { metric, reward: value, eventId: typeof id === "string" || typeof id === "number" ? id : randomId() };
}

function failure<Value>(value: Value, code: `${ErrorCode}`, errorMessage: string): ResolutionDetails<Value> {
  return { value, reason: "ERROR", errorCode: code as ErrorCode, errorMessage };
}

/** A flag's value is the variant's payload or, without one, its name. */
function resolution<Value>(decision: Decision, defaultValue: Value): ResolutionDetails<Value> {
  const { variant, decision_id, reason, cause, probability, rival } = decision;
  if (cause) return failure(defaultValue, ERROR_CODES[cause] ?? "GENERAL", `Whicharm gave no decision: ${cause}.`);
  const value = decision.payload ?? variant;
  if (typeof value !== typeof defaultValue) return failure(defaultValue, "TYPE_MISMATCH", `The flag's value is no ${typeof defaultValue}.`);
  return {
    value: value as Value,
    variant,
    reason: isDrawn(decision) ? "SPLIT" : reason === "fallback" ? "UNKNOWN" : "STATIC",
    flagMetadata: { decision_id, reason, ...(probability !== null && { probability }), ...(rival && { rival }) },
  };
}

/** The provider for `@openfeature/server-sdk`. */
export class WhicharmServerProvider {
  readonly metadata = { name: "whicharm" };
  readonly runsOn = "server";
  readonly #client: Client;
  readonly #options: ProviderOptions;

  constructor(client: Client, options: ProviderOptions = {}) {
    this.#client = client;
    this.#options = options;
  }

  readonly #resolve = async <Value extends JsonValue>(flag: string, defaultValue: Value, context: EvaluationContext) => {
    const options = question(flag, context, this.#options);
    if ((options.userId ?? options.anonymousId) === undefined) {
      return failure(defaultValue, "TARGETING_KEY_MISSING", "Without a user, each evaluation would be a new trial.");
    }
    const decision = await this.#client.choose(flag, options);
    const resolved = resolution(decision, defaultValue);
    if (!resolved.errorCode) this.#client.expose(decision);
    return resolved;
  };

  readonly resolveBooleanEvaluation = this.#resolve<boolean>;
  readonly resolveStringEvaluation = this.#resolve<string>;
  readonly resolveNumberEvaluation = this.#resolve<number>;
  readonly resolveObjectEvaluation = this.#resolve;

  track(metric: string, context: EvaluationContext, details?: TrackingEventDetails): void {
    this.#client.reward({ ...idsOf(context), ...rewardOf(metric, details) });
  }

  onClose(): Promise<void> {
    return this.#client.close();
  }
}

/** The provider for `@openfeature/web-sdk`, whose evaluations cannot wait. */
export class WhicharmWebProvider {
  readonly metadata = { name: "whicharm" };
  readonly runsOn = "client";
  readonly #client: Client;
  readonly #options: WebProviderOptions;
  /** By experiment, what `track()` credits. A trial outlasts a pause or a fallback, whose decisions earn nothing. */
  readonly #trials = new Map<string, Decision>();
  /** The flags that have been evaluated and wait for the page to be visible. */
  readonly #evaluated = new Set<string>();
  #decisions: Decision[] = [];
  #context: EvaluationContext | undefined;
  #isRefreshing = false;

  constructor(client: Client, options: WebProviderOptions) {
    this.#client = client;
    this.#options = options;
  }

  async initialize(context: EvaluationContext = {}): Promise<void> {
    this.#context = context;
    await this.#fetch(context);
    if (!this.#isRefreshing) this.#refreshLater();
  }

  onContextChange(old: EvaluationContext, context: EvaluationContext): Promise<void> {
    const [last, next] = [idsOf(old), idsOf(context)];
    const isSameDevice = last.anonymousId === (next.anonymousId ?? last.anonymousId);
    // A visitor who signs in is still the same person. Anyone else must not be served or rewarded as the last one.
    if (last.userId === undefined ? !isSameDevice : last.userId !== next.userId) {
      this.#decisions = [];
      this.#trials.clear();
      this.#evaluated.clear();
    }
    return this.initialize(context);
  }

  readonly #resolve = <Value extends JsonValue>(flag: string, defaultValue: Value) => {
    const decision = this.#decisions.find((each) => each.experiment === flag);
    if (!decision) {
      return this.#options.experiments.includes(flag)
        ? failure(defaultValue, "PROVIDER_NOT_READY", "The visitor's decisions have not come yet.")
        : failure(defaultValue, "FLAG_NOT_FOUND", "The flag is not among the provider's `experiments`.");
    }
    const resolved = resolution(decision, defaultValue);
    if (!resolved.errorCode) {
      this.#evaluated.add(flag);
      whenVisible(this.#exposeEvaluated);
    }
    return resolved;
  };

  readonly resolveBooleanEvaluation = this.#resolve<boolean>;
  readonly resolveStringEvaluation = this.#resolve<string>;
  readonly resolveNumberEvaluation = this.#resolve<number>;
  readonly resolveObjectEvaluation = this.#resolve;

  /** Rewards the visitor's trials, from this page or an earlier one. A reward would expose a decision that nobody saw. */
  track(metric: string, _context?: EvaluationContext, details?: TrackingEventDetails): void {
    this.#client.reward([...this.#trials.values()], rewardOf(metric, details));
  }

  onClose(): Promise<void> {
    this.#context = undefined;
    return this.#client.close();
  }

  readonly #exposeEvaluated = () => {
    for (const decision of this.#decisions) {
      const { experiment, decision_id, reason } = decision;
      if (reason !== "deferred" || !this.#evaluated.has(experiment)) continue;
      if (this.#trials.get(experiment)?.decision_id !== decision_id) this.#client.expose(decision);
      this.#trials.set(experiment, decision);
    }
    this.#evaluated.clear();
  };

  async #fetch(context: EvaluationContext): Promise<void> {
    const ask = (flag: string) => this.#client.choose(flag, question(flag, context, this.#options));
    const decisions = await Promise.all(this.#options.experiments.map(ask));
    if (context !== this.#context) return;
    this.#decisions = decisions;
    for (const each of decisions) if (each.reason === "sticky") this.#trials.set(each.experiment, each);
  }

  /** Asks again while the page is visible, so that a long visit learns of a pause. */
  #refreshLater(): void {
    this.#isRefreshing = inPage() && !!this.#context;
    if (!this.#isRefreshing) return;
    inBackground(() => {
      whenVisible(() => {
        if (this.#context) void this.#fetch(this.#context);
        this.#refreshLater();
      });
    }, REFRESH_MS);
  }
}
