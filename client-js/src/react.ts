"use client";
/** React bindings. A decision becomes a trial only when a component that uses it is mounted in a visible page. */
import { createContext, createElement, type ReactElement, type ReactNode, useContext, useEffect, useMemo, useSyncExternalStore } from "react";
import type { Client } from "./client.js";
import type { ChooseOptions, Decision, RewardOptions } from "./messages.js";
import { whenVisible } from "./runtime.js";

// A component that mounts later than this asks again, so that a long visit learns of a pause.
const FRESH_MS = 60_000;

type Visitor = Pick<ChooseOptions, "userId" | "anonymousId" | "context">;

export interface WhicharmProviderProps extends Visitor {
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
    askedAt: new Map<string, number>(),
    exposed: new Set<string>(),
    notify: () => listeners.forEach((listener) => listener()),
    subscribe: (listener: () => void) => {
      listeners.add(listener);
      return () => void listeners.delete(listener);
    },
  };
}

/** The account that each of the server's decisions has been shown to. */
const owners = new WeakMap<Decision, Visitor["userId"]>();

/** A visitor who signs in keeps the server's decisions. Whoever comes after them in the same page does not. */
function isFor(decision: Decision, userId: Visitor["userId"]): boolean {
  if (owners.get(decision) == null) owners.set(decision, userId);
  return owners.get(decision) === userId;
}

const Context = createContext<[WhicharmProviderProps, ReturnType<typeof createVisit>] | undefined>(undefined);

export function WhicharmProvider({ client, decisions, userId, anonymousId, context, children }: WhicharmProviderProps): ReactElement {
  const visit = useMemo(createVisit, [client, userId, anonymousId]);
  const value = useMemo(
    (): [WhicharmProviderProps, typeof visit] => [{ client, decisions, userId, anonymousId, context }, visit],
    [client, decisions, userId, anonymousId, context, visit],
  );
  return createElement(Context.Provider, { value }, children);
}

/** Gives the visitor's variant, and exposes it on mount. Components that mount together share one request. */
export function useVariant(experiment: string, options: VariantOptions): Variant {
  const provided = useContext(Context);
  if (!provided) throw new Error("useVariant needs a <WhicharmProvider> above it.");
  const [{ client, decisions, context, ...ids }, visit] = provided;
  const given = decisions?.filter((each) => isFor(each, ids.userId)).find((each) => each.experiment === experiment);
  // A context that changes is no new question: the visitor would keep their variant.
  const question = JSON.stringify([experiment, options.force, options.eligible, options.segment]);
  const decision = useSyncExternalStore(visit.subscribe, () => given ?? visit.decisions.get(question), () => given);

  useEffect(() => {
    if (given || Date.now() - (visit.askedAt.get(question) ?? 0) < FRESH_MS) return;
    visit.askedAt.set(question, Date.now());
    void client.choose(experiment, { ...options, ...ids, context: { ...context, ...options.context }, defer: true }).then((chosen) => {
      visit.decisions.set(question, chosen);
      visit.notify();
    });
  }, [visit, question, given]);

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
