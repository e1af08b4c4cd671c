// Generated from the OpenAPI document by `make types`.
export type paths = Record<string, never>;
export type webhooks = Record<string, never>;
export interface components {
    schemas: {
        /** ChooseRequest */
        ChooseRequest: {
            /** @description The experiment's name. */
            experiment: string;
            /** @description A user gets one trial, and the same variant ever after. An integer stands for its digits. */
            user_id?: string | number | null;
            /** @description A variant to preview. It adds no trial. */
            force?: string | null;
            /** @description One of the experiment's `segments`; required if any. */
            segment?: string | null;
            /** @description The variants allowed this time. */
            eligible?: string[] | null;
            /** @description The device's id, from before signing in. It is linked to `user_id`, or stands in for it. */
            anonymous_id?: string | number | null;
            /** @description Draws a variant, but makes no trial until /expose. Default: `false`. */
            defer?: boolean;
            /** @description Text, numbers and booleans, for the experiment's `audience`, `attributes` and `features`. */
            context?: Record<string, unknown> | null;
        };
        /** Decision */
        Decision: {
            /** @description Send it to /reward. */
            decision_id: string;
            experiment: string;
            variant: string;
            /** @description The variant's payload. */
            payload: unknown;
            /** @description The chance that the draw gave this variant; null if nothing was drawn. */
            probability: number | null;
            /**
             * @description Rewards count after `policy`, `sticky` and `deferred`, and are ignored otherwise.
             * @enum {unknown}
             */
            reason: "deferred" | "excluded" | "fallback" | "forced" | "limited" | "paused" | "policy" | "sticky" | "unavailable" | "winner";
            /** @description Whether this call added a trial. */
            counted: boolean;
            /** @description In a duel, the variant to show second; null to show the first alone. */
            rival?: string | null;
            rival_payload?: unknown;
            /** @description In a fallback for a user: if you know their variant and it is one of these, keep serving it. */
            still_served?: string[];
        };
        /** RewardRequest */
        RewardRequest: {
            /** @description As /choose gave it. Send this, or `experiment` and `user_id`. */
            decision_id?: string | null;
            /** @description Goes with `user_id`. Leave it out to credit `metric` in all the user's trials. */
            experiment?: string | null;
            /** @description The reward goes to this user's trial. An integer stands for its digits. */
            user_id?: string | number | null;
            /** @description The device's id, from before signing in. It is linked to `user_id`, or stands in for it. */
            anonymous_id?: string | number | null;
            /** @description The metric to credit: the main one unless given. */
            metric?: string | null;
            /** @description Within `reward_range`. Defaults to 1 if that is [0, 1]. */
            reward?: number | boolean;
            /** @description Tells a decision's rewards apart: required for a `sum`, and for several events of a `mean`. */
            event_id?: string | number | null;
            /** @description In a duel, the better of its two variants. */
            preferred?: string | null;
            /** @description In a duel, that neither was better. Default: `false`. */
            tie?: boolean;
            /** @description A reward from before its decision is ignored. Needed to count within `delivery_seconds`. */
            occurred_at?: string | null;
        };
        /** Outcome */
        Outcome: {
            /** @enum {unknown} */
            status: "counted" | "duplicate" | "ignored" | "late" | "not_enrolled";
            /** @description Why it did not count. */
            message?: string | null;
            /** @description If no experiment or decision was named: one for each that has the metric and the user. */
            results?: components["schemas"]["ExperimentOutcome"][] | null;
        };
        /** ExperimentOutcome */
        ExperimentOutcome: {
            experiment: string;
            /**
             * @description `ignored` if this experiment refused the reward.
             * @enum {unknown}
             */
            status: "counted" | "duplicate" | "ignored" | "late" | "not_enrolled";
            /** @description Why it did not count. */
            message?: string | null;
            /** @description The refusal, if it was one. */
            error?: components["schemas"]["ProblemBody"] | null;
        };
        /** ProblemBody */
        ProblemBody: {
            type: string;
            title: string;
            status: number;
            /** @description Stable: branch on this. */
            code: string;
            /** @description For people: the cause, and how to mend it. */
            detail: string;
            /** @description The field at fault. */
            field?: string | null;
        };
        /** Identified */
        Identified: {
            /** @enum {unknown} */
            status: "ignored" | "linked";
            /** @description Why it was ignored. */
            message?: string | null;
        };
    };
    responses: never;
    parameters: never;
    requestBodies: never;
    headers: never;
    pathItems: never;
}
export type $defs = Record<string, never>;
export type operations = Record<string, never>;
