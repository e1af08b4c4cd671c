// Reads the service's OpenAPI document from standard input, and prints src/schema.ts.
import { json } from "node:stream/consumers";
import openapiTS, { astToString } from "openapi-typescript";

const document = await json(process.stdin);
const schemas = {};

function include(name) {
  if (name in schemas) return;
  schemas[name] = document.components.schemas[name];
  for (const [, used] of JSON.stringify(schemas[name]).matchAll(/"#\/components\/schemas\/(\w+)"/g)) include(used);
}

["ChooseRequest", "Decision", "RewardRequest", "Outcome", "Identified"].forEach(include);
const options = { defaultNonNullable: false, emptyObjectsUnknown: true };
const types = await openapiTS({ ...document, paths: {}, webhooks: {}, components: { schemas } }, options);
process.stdout.write(`// Generated from the OpenAPI document by \`make types\`.\n${astToString(types)}`);
