// Uses the types that openapi-typescript made, giving only the fields that the service requires.
import createClient from "openapi-fetch";
import type { paths } from "./whicharm.js";

export async function run(baseUrl: string, key: string, experiment: string) {
  const api = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${key}` } });
  const created = await api.POST("/admin/experiments", {
    body: { name: experiment, variants: ["old", { name: "new", payload: { colour: "green" } }], reward_range: [0, 100] },
  });
  if (created.error) throw new Error(created.error.detail);
  const chosen = await api.POST("/choose", { body: { experiment, user_id: "u42" } });
  if (chosen.error) throw new Error(chosen.error.detail);
  const rewarded = await api.POST("/reward", { body: { decision_id: chosen.data.decision_id, reward: 25 } });
  if (rewarded.error) throw new Error(rewarded.error.detail);

  // @ts-expect-error The types must still know what is required.
  const refused = await api.POST("/choose", { body: {} });
  const highest: number = created.data.reward_range[1];
  return [highest, chosen.data.variant, rewarded.data.status, refused.error?.field];
}
