/** The client's requests and replies. Replies are the API's JSON, and options are its fields in camel case. */
import type { components } from "./schema.js";

type Schemas = components["schemas"];
type Camel<Name> = Name extends `${infer Head}_${infer Tail}` ? `${Head}${Capitalize<Camel<Tail>>}` : Name;
type Options<Fields> = { [Name in keyof Fields as Camel<Name>]?: Fields[Name] | undefined };

export type ChooseRequest = Schemas["ChooseRequest"];
export type Outcome = Schemas["Outcome"];
export type Identified = Schemas["Identified"] | { status: "failed"; message: string };
export type Json = Record<string, unknown>;

export interface Decision extends Omit<Schemas["Decision"], "reason"> {
  /** `default` if the call failed, so that this holds the caller's own default variant. */
  reason: Schemas["Decision"]["reason"] | "default";
  /** With the reason `default`, the `code` of the problem. */
  cause?: string;
}

export interface ChooseOptions extends Options<Omit<ChooseRequest, "experiment">> {
  /** The variant to serve if the call fails. With it, `choose` never throws. */
  default?: string | undefined;
  defaultPayload?: unknown;
}

export interface RewardOptions extends Options<Omit<Schemas["RewardRequest"], "occurred_at">> {
  /** When it happened: now, unless given. */
  occurredAt?: Date | string | undefined;
}

/** The id of every default decision, so that it can be stored and rewarded like any other. */
export const DEFAULT_ID = "default";

// The service reads only 256 characters at each end of a text in a context, which is at most this much of its length.
const END = 512;

/** Whether the decision holds the visitor's own variant, so that a reward for it counts. */
export const isDrawn = ({ reason }: Decision): boolean => ["policy", "sticky", "deferred"].includes(reason);

/** Returns the options under the API's names, without those that are not given. */
export function toBody(options: object): Json {
  const body: Json = {};
  for (const [name, value] of Object.entries(options)) {
    // In JSON, NaN would be null, and so pass for no id. The service refuses an empty text.
    if (value != null) body[name.replace(/[A-Z]/g, "_$&").toLowerCase()] = Number.isNaN(value) ? "" : value;
  }
  return body;
}

/** Returns a context with only the values that the service reads, and long texts without their middle. */
export function readable(context: Json): Json {
  const values: Json = {};
  for (const [name, value] of Object.entries(context)) {
    // The service refuses a body that has half of a character.
    if (typeof value === "string") values[name] = (value.slice(0, END) + value.slice(END).slice(-END)).replace(/\p{Cs}/gu, "");
    else if (typeof value === "boolean" || Number.isFinite(value) || value instanceof Date) values[name] = value;
  }
  return values;
}
