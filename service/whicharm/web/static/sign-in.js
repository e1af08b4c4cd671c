// `make demo` opens this page with a viewer key after the #, which a browser sends to no server.
const key = new URLSearchParams(location.hash.slice(1)).get("key");
if (key) {
  history.replaceState(null, "", location.pathname + location.search);
  const field = document.getElementById("key");
  field.value = key;
  field.form.requestSubmit();
}
