// Builds elements. Text only ever becomes text nodes: the page's policy forbids turning strings into markup.

/** @typedef {Node | string | false | null | undefined} Child */

/** Outlines on a grid of 24 by 24. */
const ICONS = {
  check: "M5 13l4 4L19 7",
  clip: "M20 11l-8 8a5 5 0 01-7-7l8-8a3.3 3.3 0 015 5l-8 8a1.6 1.6 0 01-2.5-2.5L15 7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  key: "M4 15a4 4 0 108 0 4 4 0 10-8 0M11 12l8-8M16 7l3 3",
  layers: "M12 4l9 4.5-9 4.5-9-4.5zM3 12.5l9 4.5 9-4.5M3 16.5l9 4.5 9-4.5",
  left: "M14 6l-6 6 6 6",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  redo: "M19 9a7.5 7.5 0 1 0 .5 5M20 4v5h-5",
  right: "M10 6l6 6-6 6",
  send: "M12 19V5M6 11l6-6 6 6",
  sliders: "M4 8h9M17 8h3M4 16h3M11 16h9M13 8a2 2 0 104 0 2 2 0 10-4 0M7 16a2 2 0 104 0 2 2 0 10-4 0",
  stop: "M7 7h10v10H7z",
  theme: "M20 14A8 8 0 1110 4a6.5 6.5 0 0010 10z",
  trash: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13",
  upload: "M12 16V5M7 9l5-5 5 5M5 20h14",
};

/** @typedef {keyof typeof ICONS} Icon */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties A string is the class.
 * @param {Child[]} children
 */
export function element(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  Object.assign(node, typeof properties === "string" ? { className: properties } : properties);
  fill(node, ...children);
  return node;
}

/**
 * Replaces a node's children.
 * @param {Element} node
 * @param {Child[]} children
 */
export function fill(node, ...children) {
  node.replaceChildren(...children.flatMap((child) => child || []));
}

/**
 * As `fill`, but changes only what differs, so that a selection, the focus and a click under way outlast it. Elements
 * with different values of `data-key` are never taken for each other.
 * @param {Element} node
 * @param {Child[]} children
 */
export function update(node, ...children) {
  let present = node.firstChild;
  for (const child of children.flatMap((child) => child || [])) {
    const wanted = typeof child === "string" ? new Text(child) : child;
    if (present && identity(present) === identity(wanted)) {
      assimilate(present, wanted);
      present = present.nextSibling;
    } else {
      node.insertBefore(wanted, present);
    }
  }
  while (present?.nextSibling) present.nextSibling.remove();
  present?.remove();
}

/** @param {Node} node */
function identity(node) {
  return `${node.nodeName} ${node instanceof HTMLElement && node.dataset.key}`;
}

/**
 * @param {Node} present
 * @param {Node} wanted
 */
function assimilate(present, wanted) {
  if (!(present instanceof Element && wanted instanceof Element)) {
    if (present.nodeValue !== wanted.nodeValue) present.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (present.getAttribute(name) === value) continue;
    // The page's policy lets a style be set only through its object.
    if (name === "style" && present instanceof HTMLElement) present.style.cssText = value;
    else present.setAttribute(name, value);
  }
  if (present instanceof HTMLElement && wanted instanceof HTMLElement) present.onclick = wanted.onclick;
  update(present, ...wanted.childNodes);
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Node[]} children
 */
export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/**
 * An element of `index.html`.
 * @template {HTMLElement} [Kind=HTMLElement]
 * @param {string} id
 * @param {new () => Kind} [kind]
 */
export function find(id, kind) {
  const node = document.getElementById(id);
  if (!(node instanceof (kind ?? HTMLElement))) throw new Error(`the page lacks #${id}`);
  return /** @type {Kind} */ (node);
}

/** @param {Icon} name */
export function icon(name) {
  return shape(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" },
    shape("path", { d: ICONS[name] }),
  );
}

/**
 * A click handler that ignores the rest of a double click. It is for buttons that slide under the pointer as a result
 * of the first click.
 * @param {() => unknown} act
 * @returns {(event: MouseEvent) => unknown}
 */
export function firstClickOnly(act) {
  return (event) => event.detail <= 1 && act();
}

/**
 * @param {Icon} name
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} onclick
 */
export function iconButton(name, label, onclick) {
  return element("button", { type: "button", title: label, ariaLabel: label, onclick }, icon(name));
}

/**
 * @param {string} label
 * @param {() => unknown} act
 */
export function textButton(label, act) {
  return element("button", { type: "button", className: "outlined", onclick: firstClickOnly(act) }, label);
}

/**
 * @param {string} label
 * @param {() => string} text
 */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(text());
    fill(button, icon("check"));
    setTimeout(() => fill(button, icon("copy")), 1500);
  });
  return button;
}

/** @param {string} text */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A server that is reached over plain HTTP from another machine has no such API.
  const focused = document.activeElement;
  const field = element("textarea", { className: "unseen", value: text });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  if (focused instanceof HTMLElement) focused.focus();
  if (!isCopied) throw new Error("The browser refused to copy.");
}

/**
 * Sets the options in one of the server's sentences as code, and so what it has between backticks.
 * @param {string} sentence
 */
export function withCode(sentence) {
  const pieces = sentence.split(/(`[^`]+`|(?<!\S)--[a-z-]+(?: auto| none| \d+(?:\.\d+)?)?)/);
  return pieces.map((text, at) => (at % 2 ? element("code", {}, text.replaceAll("`", "")) : text));
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Shows a notice. One of the kind `error` stays until it is dismissed, and one with an offer for a minute.
 * @param {string} text
 * @param {"error" | "info"} kind
 * @param {{label: string, act: () => unknown}} [offer]
 */
export function notify(text, kind, offer) {
  const list = find("notices");
  const dismiss = () => notice.remove();
  const accept = () => {
    dismiss();
    return offer?.act();
  };
  /** @type {HTMLElement} */
  const notice = element(
    "div",
    `notice ${kind}${offer ? " offer" : ""}`,
    element("span", {}, text),
    offer && textButton(offer.label, accept),
    iconButton("close", "Dismiss", firstClickOnly(dismiss)),
  );
  if (!offer) [...list.children].find((earlier) => earlier.textContent === text)?.remove();
  list.append(notice);
  if (kind === "info") setTimeout(dismiss, offer ? 60_000 : 10_000);
}

/** Dismisses the notices that offer nothing. */
export function clearNotices() {
  for (const notice of find("notices").querySelectorAll(".notice:not(.offer)")) notice.remove();
}

/** @param {number} milliseconds */
export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/**
 * @param {string} label
 * @param {number} done
 * @param {number} total 0 if it is unknown.
 */
export function progressBar(label, done, total) {
  const bar = element("progress", total > 0 ? { max: total, value: done } : {});
  return element("label", "progress", element("span", {}, label), bar);
}

export function hasTouchKeyboard() {
  return matchMedia("(pointer: coarse)").matches;
}

/**
 * Shift, a touch keyboard and an input method all keep Enter for themselves.
 * @param {KeyboardEvent} event
 * @param {HTMLFormElement} form
 */
export function submitOnEnter(event, form) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || hasTouchKeyboard()) return;
  event.preventDefault();
  form.requestSubmit();
}
