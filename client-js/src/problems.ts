/** An error as the API describes it. */
export class Problem extends Error {
  override name = "Problem";
  retryAfterMs = 0;
  /** Whether the service was unreachable, too slow or failing, so that the same call may succeed later. */
  readonly isTemporary: boolean;

  constructor(
    readonly status: number,
    readonly code: string,
    readonly detail: string,
    readonly field?: string | null,
  ) {
    super(detail);
    // Some proxies answer 404 while they have no service to pass a call to.
    this.isTemporary = status >= 500 || [408, 429, code === "not_whicharm" && 404].includes(status);
  }
}

export const isProblem = (result: unknown): result is Problem => result instanceof Problem;

/** Whether no answer came from the service. Its own refusals, a 503 too, come at once and show that it is up. */
export const isSilence = (result: unknown): boolean =>
  isProblem(result) && result.isTemporary && ["timeout", "connection_failed", "not_whicharm"].includes(result.code);

export const invalid = (field: string, needed: string): Problem => new Problem(422, "invalid_field", `\`${field}\` must be ${needed}.`, field);

/** Outages are logged as warnings, and the caller's mistakes and lost rewards as errors. */
export type Logger = Record<"warn" | "error", (message: string) => void>;

/** Logs what follows from a problem, at the level that the problem calls for. */
export type Log = (consequence: string, cause: { detail: string; isTemporary?: boolean }) => void;
