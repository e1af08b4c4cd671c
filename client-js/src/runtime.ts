/** What differs between a page, Node and an edge runtime. */

export const inPage = (): boolean => typeof document !== "undefined";

/** Starts a timer that does not keep a Node process alive. */
export function inBackground(callback: () => void, ms: number): void {
  (setTimeout(callback, ms) as unknown as { unref?: () => void }).unref?.();
}

// `crypto.randomUUID` is missing from pages that are not served over HTTPS.
export const randomId = (): string => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Calls back once the page is visible, unless the function that it returns has been called by then. */
export function whenVisible(callback: () => void): () => void {
  if (!inPage() || !document.hidden) {
    callback();
    return () => {};
  }
  addEventListener("visibilitychange", callback, { once: true });
  return () => removeEventListener("visibilitychange", callback);
}

/** A list that outlasts the page: what an earlier page stored, and a function that stores another. */
export type Slot<Item> = [stored: Item[], save: (items: Iterable<Item>) => void];

/** Returns the slot of that name in `localStorage`. Without a name, or where storage is blocked, it keeps nothing. */
export function slot<Item>(name: string | false): Slot<Item> {
  const attempt = (use: (name: string) => unknown) => {
    try {
      return name ? use(`whicharm.${name}`) : [];
    } catch {
      return [];
    }
  };
  return [
    attempt((key) => [...(JSON.parse(localStorage.getItem(key)!) as Item[])]) as Item[],
    (items) => attempt((key) => localStorage.setItem(key, JSON.stringify([...items]))),
  ];
}
