"use client";
/** React bindings. A decision becomes a trial only when a component that uses it is mounted in a visible page. */
import { createContext, createElement, type ReactElement, type ReactNode, useContext, useEffect, useMemo, useSyncExternalStore } from "react";
import type { Client } from "./client.js";
import { type ChooseOptions, type Decision, readable, type RewardOptions } from "./messages.js";
import { whenVisible } from "./runtime.js";

// A component that mounts later than this asks again, so that a long visit learns of a pause.
const FRESH_MS = 60_000;

type Ids = Pick<ChooseOptions, "userId" | "anonymousId">;

export interface WhicharmProviderProps extends Ids, Pick<ChooseOptions, "context"> {
  client: Client;
  /** Decisions that the server made, as plain JSON. The page never asks for these experiments. */
  decisions?: readonly Decision[] | undefined;
  children?: ReactNode;
}

export interface VariantOptions extends Omit<ChooseOptions, "userId" | "anonymousId" | "defer"> {
  default: string;
}

export interface Variant {
  /** Undefined until the decision has come. Show no variant meanwhile, and nothing flickers. */
  variant: string | undefined;
  payload: unknown;
  decision: Decision | undefined;
  /** Queues a reward for the decision. */
  reward: (reward?: number | boolean | RewardOptions) => void;
}

/** What the page has asked for and exposed, for one visitor. */
function createVisit() {
  const listeners = new Set<() => void>();
  return {
    decisions: new Map<string, Decision>(),
    asked: new Map<string, { at: number; contextText: string }>(),
    exposed: new Set<string>(),
    notify: () => listeners.forEach((listener) => listener()),
    subscribe: (listener: () => void) => {
      listeners.add(listener);
      return () => void listeners.delete(listener);
    },
  };
}

/** The visitor that each of the server's decisions was handed over for. */
const owners = new WeakMap<Decision, Ids>();

/** A visitor who signs in keeps the server's decisions. Whoever comes after them in the same page does not. */
function isFor(decision: Decision, { userId, anonymousId }: Ids): boolean {
  const owner = owners.get(decision) ?? {};
  if (owner.userId != null) return owner.userId === userId;
  const device = owner.anonymousId ?? anonymousId;
  if (anonymousId != null && anonymousId !== device) return false;
  owners.set(decision, { userId, anonymousId: device });
  return true;
}

const Context = createContext<[WhicharmProviderProps, ReturnType<typeof createVisit>] | undefined>(undefined);

export function WhicharmProvider({ client, decisions, userId, anonymousId, context, children }: WhicharmProviderProps): ReactElement {
  const visit = useMemo(createVisit, [client, userId, anonymousId]);
  const value = useMemo((): [WhicharmProviderProps, typeof visit] => {
    const ids = { userId, anonymousId };
    return [{ client, decisions: decisions?.filter((each) => isFor(each, ids)), context, ...ids }, visit];
  }, [client, decisions, userId, anonymousId, context, visit]);
  return createElement(Context.Provider, { value }, children);
}

/** Gives the visitor's variant, and exposes it on mount. Components that mount together share one request. */
export function useVariant(experiment: string, options: VariantOptions): Variant {
  const provided = useContext(Context);
  if (!provided) throw new Error("useVariant needs a <WhicharmProvider> above it.");
  const [{ client, decisions, context: shared, ...ids }, visit] = provided;
  const given = decisions?.find((each) => each.experiment === experiment);
  const question = JSON.stringify([experiment, options.force, options.eligible, options.segment]);
  const decision = useSyncExternalStore(visit.subscribe, () => given ?? visit.decisions.get(question), () => given);
  const context = readable({ ...shared, ...options.context });
  const contextText = JSON.stringify(context);
  // Another context may bring an excluded visitor into the audience. Anyone else would keep their variant.
  const isExcluded = decision?.reason === "excluded";

  useEffect(() => {
    const last = visit.asked.get(question);
    const isAnswered = last && Date.now() - last.at < FRESH_MS && (!isExcluded || last.contextText === contextText);
    if (given || isAnswered) return;
    visit.asked.set(question, { at: Date.now(), contextText });
    void client.choose(experiment, { ...options, ...ids, context, defer: true }).then((chosen) => {
      // With the time in its context, a component that rendered for the same answer would ask for ever.
      if (isExcluded && chosen.reason === "excluded" && chosen.variant === decision.variant) return;
      visit.decisions.set(question, chosen);
      visit.notify();
    });
  }, [visit, question, given, isExcluded && contextText]);

  useEffect(() => {
    if (!decision) return undefined;
    return whenVisible(() => {
      if (!visit.exposed.has(decision.decision_id)) client.expose(decision);
      visit.exposed.add(decision.decision_id);
    });
  }, [visit, decision]);

  return useMemo(
    () => ({ variant: decision?.variant, payload: decision?.payload, decision, reward: (reward) => decision && client.reward(decision, reward) }),
    [client, decision],
  );
}
