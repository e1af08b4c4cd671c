// Sends each form once, and only if it would be accepted, so that nothing typed is lost.

// The second click of a double click can land on the next page, on the button that undoes the first.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault(), true);

const checked = new WeakSet();

addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post" || checked.delete(form)) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  // If the service cannot say, the form goes anyway and gets its own answer.
  const session = await fetch("/session", { signal: AbortSignal.timeout(5000) }).then((reply) => reply.json()).catch(() => ({}));
  const isSignedOut = session.signed_in === false && !("keyless" in form.dataset);
  document.getElementById("signed-out").hidden = !isSignedOut;
  if (isSignedOut) return void (form.ariaBusy = null);
  // Signing in, in any tab, renews the token.
  form.elements.csrf.value = session.csrf ?? form.elements.csrf.value;
  checked.add(form);
  form.requestSubmit(event.submitter);
});

// Going back can restore a page as it was left.
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => (form.ariaBusy = null)));

// A browser cannot point at a half-typed date inside a closed fold, and would refuse the form in silence.
addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
