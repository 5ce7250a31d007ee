// The notices at the foot of the page, which outlast dialogs.

import { action, byId, h } from "./dom.js";

const NOTICE_MS = 15_000;

const notices = byId("notices");

// The page scrolls until the focus is clear of them, now and as it moves.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingBottom = `${notices.offsetHeight}px`;
  const focused = document.activeElement;
  const isCovered = focused.getBoundingClientRect().bottom > notices.getBoundingClientRect().top;
  if (notices.offsetHeight && isCovered && focused.matches("main :is(a, button, input, select)")) {
    (focused.closest("tr") ?? focused).scrollIntoView({ block: "nearest" });
  }
}).observe(notices);

let passing = null;

/** An error stays until it is dismissed. Any other notice also goes when the next one comes. */
export function notify(content, { isError = false, stays = isError } = {}) {
  const notice = h(
    `p${isError ? ".alarm" : ""}`,
    h("span", content),
    action("dismiss", "", "Dismiss", ".link"),
  );
  notices.append(notice);
  notices.scrollTop = notices.scrollHeight;
  if (!stays) {
    passing?.remove();
    passing = notice;
    setTimeout(() => notice.matches(":focus-within") || notice.remove(), NOTICE_MS);
  }
  return notice;
}

export function dismiss(notice) {
  notice.remove();
  const next = notices.querySelector("button") ?? document.querySelector("[aria-current]");
  next.focus({ preventScroll: true });
}

export async function reportingErrors(task) {
  try {
    await task();
  } catch (error) {
    notify(error.message, { isError: true });
  }
}
