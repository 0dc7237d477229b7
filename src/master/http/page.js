// Fetches the page again every few seconds, and swaps its content in.
async function refresh() {
  const isSelecting = !getSelection().isCollapsed;
  if (!document.hidden && !isSelecting) {
    let main = null;
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
      main = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    } catch {
      // `main` stays null, which shows the notice that the page is out of date.
    }
    if (main) document.querySelector("main").replaceWith(main);
    document.getElementById("stale").hidden = main !== null;
  }
  setTimeout(refresh, 3000);
}
setTimeout(refresh, 3000);
