// Runs the TypeScript client for `tests.support.clients`: each line of input is a call, and gets a line back.
import { createInterface } from "node:readline";
import { Client, Problem } from "whicharm";

const camel = (fields) =>
  Object.fromEntries(Object.entries(fields).map(([name, value]) => [name.replace(/_(.)/g, (_, letter) => letter.toUpperCase()), value]));

const [url, key, settings] = process.argv.slice(2);
const { chooseSeconds, rewardSeconds, ...sizes } = camel(JSON.parse(settings));
const logger = { warn: (text) => console.error(`WARNING ${text}`), error: (text) => console.error(`ERROR ${text}`) };
const client = new Client({ url, key, logger, chooseMs: chooseSeconds && 1000 * chooseSeconds, rewardMs: rewardSeconds && 1000 * rewardSeconds, ...sizes });

function described(error) {
  if (error instanceof Problem) return { error: error.code };
  throw error;
}

const calls = {
  choose: (requests) => Promise.all(requests.map(({ experiment, ...fields }) => client.choose(experiment, camel(fields)).catch(described))),
  reward: ({ decision_id: id, ...fields }) => (id ? client.reward(id, camel(fields)) : client.reward(camel(fields))),
  expose: (decision) => client.expose(decision),
  identify: (ids) => client.identify(...ids),
  flush: () => client.flush(),
  close: () => client.close(),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, argument] = JSON.parse(line);
  const started = performance.now();
  const result = await calls[name](argument);
  console.log(JSON.stringify([result, performance.now() - started]));
}
