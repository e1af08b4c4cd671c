/** The client's calls that choose, reward, expose and identify. */
import { type Breaker, createBreaker } from "./breaker.js";
import { type Cache, createCache } from "./cache.js";
import {
  type ChooseOptions,
  type ChooseRequest,
  type Decision,
  DEFAULT_ID,
  type Identified,
  type Json,
  readable,
  type RewardOptions,
  toBody,
} from "./messages.js";
import { invalid, isProblem, type Log, type Logger, Problem } from "./problems.js";
import { createQueue, type Queue, type Queued } from "./queue.js";
import { inPage, randomId, slot } from "./runtime.js";
import { createTransport, inBatches, sendBatch, toProblem, type Transport } from "./transport.js";

export interface ClientOptions {
  url: string;
  /** A client key on a server, and a public key in a page. */
  key: string;
  /** The wait for `choose` and `identify`: 500 on a server, and 2,000 in a page. */
  chooseMs?: number | undefined;
  /** The wait for `flush` and `close`, and for each try of the queue: 5,000. */
  rewardMs?: number | undefined;
  /** How many decisions are kept for an outage: 10,000 on a server, and 100 in a page. */
  cacheSize?: number | undefined;
  /** How many rewards and exposures may wait: 10,000. */
  queueSize?: number | undefined;
  /** In a page, `false` keeps everything out of `localStorage`. */
  store?: boolean | undefined;
  /** Takes the place of `console`. */
  logger?: Logger | undefined;
}

type Call = [request: ChooseRequest, resolve: (result: Decision | Problem) => void];

const NOT_ASKED = new Problem(503, "not_asked", "The service did not answer in time.");

/** A client of one service. Make one, and share it. */
export class Client {
  /** In a page, the device's id, which `choose` sends unless it is given an id. A server has none. */
  readonly anonymousId: string | undefined;
  protected post: Transport["post"];
  protected enqueue: (item: Queued) => void;
  readonly #breaker: Breaker;
  readonly #cache: Cache;
  readonly #queue: Queue;
  readonly #log: Log;
  readonly #deadline: () => AbortSignal;
  readonly #gathered: Call[] = [];

  constructor(options: ClientOptions) {
    const { url, key, rewardMs = 5000, queueSize = 10_000, store = true, logger = console } = options;
    const { chooseMs = inPage() ? 2000 : 500, cacheSize = inPage() ? 100 : 10_000 } = options;
    for (const [name, value] of Object.entries({ chooseMs, rewardMs, queueSize, cacheSize })) {
      const least = name === "cacheSize" ? 0 : 1;
      if (!Number.isInteger(value) || value < least || value > 1e9) throw invalid(name, `an integer from ${least} to 1e9`);
    }
    const stored = <Item>(name: string) => slot<Item>(store && inPage() && name);
    const transport = createTransport(url, key);
    const probe = () => transport.post("/choose/batch", { requests: [] }, this.#deadline());
    this.#log = (consequence, cause) => logger[cause.isTemporary ? "warn" : "error"](`Whicharm: ${consequence}: ${cause.detail}`);
    this.#deadline = () => AbortSignal.timeout(chooseMs);
    this.#breaker = createBreaker(stored(`breaker ${url}`), chooseMs, probe, this.#log);
    this.#cache = createCache(stored(`cache ${url}`), cacheSize);
    this.#queue = createQueue(transport, queueSize, rewardMs, this.#log);
    this.post = transport.post;
    this.enqueue = this.#queue.add;
    if (inPage()) {
      const [[device], save] = stored<string>("device");
      save([(this.anonymousId = device ?? randomId())]);
    }
  }

  /**
   * Returns the decision: which variant this visitor should see. Calls made in the same tick share one request.
   * If the call fails, it gives their earlier decision or `default`. Without a default it throws a Problem.
   */
  async choose(experiment: string, options: ChooseOptions = {}): Promise<Decision> {
    const { default: variant, defaultPayload = null, context, ...fields } = options;
    // A public key may not send both ids.
    if (inPage()) fields.anonymousId = fields.userId == null ? (fields.anonymousId ?? this.anonymousId) : null;
    const request = toBody({ ...fields, experiment, context: context && readable(context) }) as ChooseRequest;
    const result = await new Promise<Decision | Problem>((resolve) => {
      if (this.#gathered.push([request, resolve]) === 1) queueMicrotask(() => this.#askGathered());
    });
    const earlier = this.#cache(request, result);
    if (isProblem(result)) {
      if (variant == null) throw result;
      if (result !== NOT_ASKED) this.#log(`serving the ${earlier ? "earlier decision" : "default"} of "${experiment}"`, result);
      if (!earlier) {
        return { decision_id: DEFAULT_ID, experiment, variant, payload: defaultPayload, probability: null, reason: "default", counted: false, cause: result.code };
      }
    }
    // As the service would have, had it got the call.
    if (earlier && !request.defer) this.expose(earlier);
    return earlier ?? (result as Decision);
  }

  /** Queues the report that a deferred decision's variant was seen, which makes it a trial. Safe to repeat. */
  expose(decision: Decision | string): void {
    const id = typeof decision === "string" ? decision : decision.reason === "deferred" && decision.decision_id;
    if (id && id !== DEFAULT_ID) this.enqueue(id);
  }

  /** Queues a reward for a decision or its id. Of several decisions, it credits those whose experiment has the `metric`. */
  reward(decision: Decision | string | readonly (Decision | string)[], reward?: number | boolean | RewardOptions): void;
  /** Queues a reward for a user's trial in `experiment`, or else in every experiment that has the `metric`. */
  reward(reward: RewardOptions): void;
  reward(target: Decision | string | readonly (Decision | string)[] | RewardOptions, reward?: number | boolean | RewardOptions): void {
    const details = toBody(typeof reward === "object" ? { ...reward } : { reward });
    const bodies = ([target].flat() as (Decision | string | RewardOptions | undefined)[])
      .map((each) => (typeof each === "string" ? { decision_id: each } : each && "variant" in each ? { decision_id: each.decision_id } : toBody({ ...each })))
      .filter((body) => body.decision_id !== DEFAULT_ID);
    const group = { size: bodies.length };
    for (const body of bodies) this.enqueue({ body: { ...body, ...details }, group, at: Date.now() });
  }

  /** Links an account to the device that it signed in on. It needs a client key with no scope, and never throws. */
  async identify(userId: string | number, anonymousId: string | number): Promise<Identified> {
    const reply = await this.#ask("/identify", toBody({ userId, anonymousId }), true);
    if (!isProblem(reply) && reply.status) return reply as Identified;
    const problem = toProblem(reply);
    this.#log("/identify failed", problem);
    return { status: "failed", message: problem.detail };
  }

  /** Sends what is queued, and returns whether that was done within `rewardMs`. The rest stays queued. */
  flush(): Promise<boolean> {
    return this.#queue.flush();
  }

  /** Flushes, and then drops and logs whatever is still queued. */
  close(): Promise<void> {
    return this.#queue.close();
  }

  #askGathered(): void {
    for (const calls of inBatches(this.#gathered)) {
      const requests = calls.map(([request]) => request);
      // Without an id, a retry could count a second trial.
      const countsOnce = requests.every((request) => request.user_id ?? request.anonymous_id);
      void sendBatch<Decision>((body) => this.#ask("/choose/batch", body, countsOnce), requests, "variant").then((results) =>
        calls.forEach(([, resolve], index) => resolve(results[index]!)),
      );
    }
  }

  /** Makes a call that a page waits for. A server process that dies drops its connections, and another can answer at once. */
  async #ask(path: string, body: Json, mayRepeat: boolean): Promise<Json | Problem> {
    if (this.#breaker.isOpen()) return NOT_ASKED;
    const signal = this.#deadline();
    let reply = await this.post(path, body, signal);
    if (mayRepeat && reply.code === "connection_failed") reply = await this.post(path, body, signal);
    this.#breaker.record(reply);
    return reply;
  }
}
