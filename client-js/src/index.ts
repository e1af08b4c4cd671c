export { Client, type ClientOptions } from "./client.js";
export type { ChooseOptions, Decision, Identified, RewardOptions } from "./messages.js";
export { type Logger, Problem } from "./problems.js";
