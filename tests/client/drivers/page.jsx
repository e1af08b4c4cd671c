// The page of test_in_browser.py. Its tests call what it puts on `window`.
import { OpenFeature } from "@openfeature/web-sdk";
import { StrictMode } from "react";
import { flushSync } from "react-dom";
import { createRoot } from "react-dom/client";
import { Client } from "whicharm";
import { WhicharmWebProvider } from "whicharm/openfeature";
import { useVariant, WhicharmProvider } from "whicharm/react";

/** Every variant that has been in the document, by experiment. */
const painted = {};
new MutationObserver(() => {
  for (const { id, textContent } of document.querySelectorAll("a")) {
    if (textContent && painted[id]?.at(-1) !== textContent) (painted[id] ??= []).push(textContent);
  }
}).observe(document, { subtree: true, childList: true, characterData: true });

function Link({ experiment }) {
  const { variant, reward } = useVariant(experiment, { default: "fallen" });
  return <a id={experiment} href="/left.html" onClick={() => reward()}>{variant}</a>;
}

const root = createRoot(document.querySelector("main"));

function show(experiments, props) {
  const tree = (
    <StrictMode>
      <WhicharmProvider client={window.ab} {...props}>
        {experiments.map((each) => <Link key={each} experiment={each} />)}
      </WhicharmProvider>
    </StrictMode>
  );
  flushSync(() => root.render(tree));
}

Object.assign(window, { Client, OpenFeature, WhicharmWebProvider, painted, show });
