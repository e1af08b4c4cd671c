/** A client for users' tests: the real Client, connected to a stand-in for the service. */
import { Client } from "./client.js";
import type { ChooseRequest, Decision, Json } from "./messages.js";
import { invalid, type Logger, Problem } from "./problems.js";
import { isExposure } from "./queue.js";

export interface Call {
  name: "choose" | "expose" | "reward" | "identify";
  /** As the service would get them, without the time that the queue adds. */
  fields: Json;
}

export interface FakeOptions {
  /** By experiment, and then by variant. */
  payloads?: Record<string, Record<string, unknown>>;
  /** Each duel's second variant. */
  rivals?: Record<string, string>;
  /** While it is true, the service seems unreachable. */
  down?: boolean;
  logger?: Logger;
}

/** A Client that needs no service. It serves the variants that it is given, and records calls at once. */
export class FakeClient extends Client {
  payloads: Record<string, Record<string, unknown>>;
  rivals: Record<string, string>;
  down: boolean;
  readonly calls: Call[] = [];
  #decisions = 0;

  constructor(
    public variants: Record<string, string> = {},
    { payloads = {}, rivals = {}, down = false, logger }: FakeOptions = {},
  ) {
    super({ url: "http://fake.invalid", key: "no-key", store: false, cacheSize: 0, logger });
    this.payloads = payloads;
    this.rivals = rivals;
    this.down = down;
    this.enqueue = (item) => this.calls.push(isExposure(item) ? { name: "expose", fields: { decision_id: item } } : { name: "reward", fields: item.body });
    this.post = (path, body) => Promise.resolve(this.#answer(path, body));
  }

  /** Returns the fields of each recorded call with that name, in order. */
  sent(name: Call["name"]): Json[] {
    return this.calls.filter((call) => call.name === name).map((call) => call.fields);
  }

  #answer(path: string, body: Json): Json | Problem {
    const requests = body.requests as ChooseRequest[] | undefined;
    for (const fields of requests ?? [body]) this.calls.push({ name: path === "/identify" ? "identify" : "choose", fields });
    if (this.down) return new Problem(503, "unavailable", "This FakeClient is `down`.");
    return requests ? { results: requests.map((request) => this.#decide(request)) } : { status: "linked" };
  }

  #decide({ experiment, eligible, force, defer }: ChooseRequest): Decision | { error: Problem } {
    const own = Object.hasOwn(this.variants, experiment) ? this.variants[experiment] : undefined;
    if (own === undefined) return { error: new Problem(404, "unknown_experiment", `No experiment is named "${experiment}".`, "experiment") };
    const allows = (name: string) => eligible?.includes(name) ?? true;
    const variant = force ?? (allows(own) ? own : eligible?.[0]);
    if (variant === undefined) return { error: invalid("eligible", "a list of one or more variants") };
    const reason = force ? "forced" : defer ? "deferred" : "policy";
    const payloadOf = (name: string) => this.payloads[experiment]?.[name] ?? null;
    const rival = this.rivals[experiment];
    return {
      decision_id: `fake-${++this.#decisions}`,
      experiment,
      variant,
      payload: payloadOf(variant),
      probability: force ? null : 1,
      reason,
      counted: reason === "policy",
      ...(rival && !force && rival !== variant && allows(rival) && { rival, rival_payload: payloadOf(rival) }),
    };
  }
}
