// Fetches the page again every few seconds, and changes only what differs. So the reader's scroll
// positions, focus and half-typed search stay as they are.

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.nodeName === "FORM" || old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // A child with an id is matched by that, and any other by its place.
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) {
    if (child.id && !ids.has(child.id)) child.remove();
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    if (next?.nodeName === child.nodeName && next.id === child.id) {
      update(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

// Returns why the page could not be brought up to date, or "".
async function refresh() {
  if (!getSelection().isCollapsed) return "Updates are paused while text is selected";
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    update(document.querySelector("main"), page.querySelector("main"));
    return "";
  } catch {
    return "The master does not answer";
  }
}

let updated = new Date();
async function keepFresh() {
  if (!document.hidden) {
    const problem = await refresh();
    if (!problem) updated = new Date();
    const notice = document.getElementById("stale");
    const text = problem && `${problem}, so this is out of date since ${updated.toLocaleTimeString()}.`;
    if (notice.textContent !== text) notice.textContent = text;
    notice.hidden = !problem;
  }
  setTimeout(keepFresh, 3000);
}
setTimeout(keepFresh, 3000);
