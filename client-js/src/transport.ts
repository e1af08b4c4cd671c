/** Makes HTTP calls to the service, and gives every failure as a Problem. */
import type { Json } from "./messages.js";
import { invalid, isProblem, Problem } from "./problems.js";
import { inPage } from "./runtime.js";

/** The service may hold a larger batch for a second. This many rewards also fit the 64 KiB that may outlive a page. */
const BATCH_ITEMS = 99;

export interface Transport {
  post: (path: string, body: Json, signal: AbortSignal) => Promise<Json | Problem>;
  /**
   * Converts our time to the service's. It errs late, by up to a second, since a reward from before its decision is ignored.
   * A visitor's clock may be hours out, so until a reply has come a page gets an invalid date, which is null in JSON.
   */
  dateOf: (ms: number) => Date;
}

export function createTransport(address: string, key: string): Transport {
  if (!/^(https?:\/\/[^/?#@]|\/)[^?#]*$/.test(address)) throw invalid("url", "the service's http or https address");
  if (!/^[!-~]+$/.test(key || "")) throw invalid("key", "one of the service's keys");
  const url = address.replace(/\/+$/, "");
  let clockOffsetMs = inPage() ? NaN : 1000;

  const post: Transport["post"] = async (path, fields, signal) => {
    const askedAt = Date.now();
    let body, text, answer;
    let reply!: Response;
    try {
      body = JSON.stringify(fields);
      // A redirect could carry the key elsewhere.
      const request = { method: "POST", body, signal, redirect: "manual" } as const;
      // In a page, a header would cost a preflight.
      reply = await (inPage()
        ? fetch(`${url}${path}?key=${encodeURIComponent(key)}`, { ...request, keepalive: path !== "/choose/batch" })
        : fetch(`${url}${path}`, { ...request, headers: { Authorization: `Bearer ${key}`, "Content-Type": "application/json" } }));
      text = await reply.text();
      answer = JSON.parse(text) as Json | null;
    } catch (error) {
      if (!body) return new Problem(400, "invalid_json", String(error));
      if (signal.aborted) return new Problem(504, "timeout", `${url} did not answer in time.`);
      if (text === undefined) return new Problem(502, "connection_failed", `The call to ${url} failed.`);
    }
    // The header was written between the call and now, and is cut to whole seconds.
    const date = Date.parse(reply.headers.get("Date")!);
    if (date) clockOffsetMs = Math.min(date + 1000 - askedAt, clockOffsetMs > date - Date.now() ? clockOffsetMs : Infinity);
    if (reply.ok && answer) return answer;
    const problem = toProblem(answer, reply.status);
    problem.retryAfterMs = 1000 * Number(reply.headers.get("Retry-After")) || 0;
    return problem;
  };

  return { post, dateOf: (ms) => new Date(ms + clockOffsetMs) };
}

/** Empties the list, a batch at a time. */
export function* inBatches<Item>(items: Item[]): Generator<Item[]> {
  while (items.length) yield items.splice(0, BATCH_ITEMS);
}

export function toProblem(body?: unknown, httpStatus = 200): Problem {
  const { status, code, detail, field } = (body ?? {}) as Partial<Problem>;
  return status && code && detail
    ? new Problem(status, code, detail, field)
    : new Problem(httpStatus, "not_whicharm", `The answer, ${httpStatus}, is not the service's.`);
}

/**
 * Returns a result for each request: an object that has the field `expected`, or a Problem.
 * If the batch's body is refused, each request is sent alone, so that one visitor's bad value costs the others nothing.
 */
export async function sendBatch<Result>(
  post: (body: Json) => Promise<Json | Problem>,
  requests: Json[],
  expected: keyof Result & string,
): Promise<(Result | Problem)[]> {
  const reply = await post({ requests });
  if (isProblem(reply)) {
    return requests.length > 1 && [400, 413, 422].includes(reply.status)
      ? (await Promise.all(requests.map((request) => sendBatch<Result>(post, [request], expected)))).flat()
      : requests.map(() => reply);
  }
  return requests.map((_, index) => {
    const row = (reply.results as Json[] | undefined)?.[index];
    return row?.[expected] ? (row as Result) : toProblem(row?.error);
  });
}
