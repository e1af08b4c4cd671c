// Sends each form once, from the page itself, so that no failure loses what was typed.
import { morph, parsed } from "./morph.js";

const PATIENCE_MS = 60_000;
const NOTICES = ["signed-out", "unanswered", "refused"];
const notify = (id) => NOTICES.forEach((each) => (document.getElementById(each).hidden = each !== id));

// The second click of a double click can land on the next page, on the button that undoes the first.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button, .button") && event.preventDefault(), true);

// A link waits for a form that is on its way, since leaving could drop it or hide its refusal.
let isSending = false, nextUrl = null;
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!isSending || !link || link.hash || link.target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  nextUrl = link.href;
});

async function send(form, submitter) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const sent = new URLSearchParams(new FormData(form, submitter));
  const session = await (await fetch("/session", { signal })).json();
  if (!session.signed_in && !("keyless" in form.dataset)) return notify("signed-out");
  // Signing in, in any tab, renews the token.
  sent.set("csrf", (form.elements.csrf.value = session.csrf));
  // A password manager offers to save a key only if the browser itself sends it.
  if ("keyless" in form.dataset) return form.submit();
  const reply = await fetch(form.action, { method: "POST", body: sent, signal });
  if (reply.redirected) {
    if (nextUrl) location.assign(nextUrl);
    // The form leaves the history, so Back cannot send it again.
    else location.replace(reply.url);
    return true;
  }
  const page = parsed(await reply.text()), problem = page.getElementById("problem");
  if (problem) {
    document.getElementById("refused").replaceChildren(problem);
    return notify("refused");
  }
  // Anything else is from a proxy.
  if (!page.getElementById("main")) return notify("unanswered");
  show(page, form, sent);
}

function show(page, form, sent) {
  const typedSince = [...new FormData(form)].filter(([name, text]) => text !== sent.get(name));
  document.title = page.title;
  morph(document.getElementById("main"), page.getElementById("main"));
  form.reset();
  for (const [name, text] of typedSince) if (form.elements[name]) form.elements[name].value = text;
  document.querySelector("main [autofocus]")?.focus();
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  notify(null);
  isSending = true;
  const isLeaving = await send(form, event.submitter).catch(() => notify("unanswered"));
  isSending = false;
  nextUrl = null;
  // Long enough to stop a double click, though the user may yet stop the next page from loading.
  setTimeout(() => (form.ariaBusy = null), isLeaving ? 2000 : 0);
});

// A browser cannot point at a half-typed date inside a closed fold, and would refuse the form in silence.
addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
