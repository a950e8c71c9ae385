// Reads the files that go with a message.

import { element, firstClickOnly, iconButton, messageOf, notify } from "../dom.js";
import { bytes } from "../format.js";
import { abilitiesOf, session } from "../session.js";

/** @typedef {import("./chats.js").Attachment} Attachment */

const MAX_TEXT_BYTES = 4 << 20;
/** Every request carries all images of its chat, so larger ones are shrunk. */
const MAX_SIDE = 2048;
const MAX_LOSSLESS_BYTES = 1 << 20;
const SPREADSHEET = /\.(xls[xmb]?|ods|numbers)$/i;
const AS_CSV = 'save it as "CSV UTF-8"';

/**
 * Gives the files that can be attached, and shows a notice for each that cannot.
 * @param {FileList | null | undefined} files
 */
export async function readAttachments(files) {
  /** @type {Attachment[]} */
  const attachments = [];
  for (const file of [...(files ?? [])]) {
    await readAttachment(file).then(
      (attachment) => attachments.push(attachment),
      (error) => notify(`${file.name} cannot be attached: ${messageOf(error)}.`, "error"),
    );
  }
  return attachments;
}

/**
 * Throws the reason why a file cannot be attached.
 * @param {File} file
 * @returns {Promise<Attachment>}
 */
async function readAttachment(file) {
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") {
    const { hasVision } = await abilitiesOf(session.model);
    if (!hasVision) throw new Error("the model was not started with a vision encoder (--vision)");
    return { kind: "picture", name: file.name, data: await readImage(file) };
  }
  return { kind: "text", name: file.name, data: await readText(file), size: file.size };
}

/** @param {File} file */
async function readImage(file) {
  const image = await createImageBitmap(file).catch(() => Promise.reject(new Error("the browser cannot decode it")));
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const width = Math.ceil(image.width * scale);
  const height = Math.ceil(image.height * scale);
  // Drawing also turns a photo upright, and drops what it says of where it was taken.
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  if (!context) throw new Error("the browser cannot draw it");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  const staysLossless = file.type !== "image/jpeg" && file.size <= MAX_LOSSLESS_BYTES;
  return canvas.toDataURL(staysLossless ? "image/png" : "image/jpeg", 0.92);
}

/** @param {File} file */
async function readText(file) {
  if (SPREADSHEET.test(file.name)) throw new Error(`it is a spreadsheet, and not text; ${AS_CSV}`);
  if (file.size > MAX_TEXT_BYTES) throw new Error(`a text may have ${bytes(MAX_TEXT_BYTES)} at most`);
  const content = new Uint8Array(await file.arrayBuffer());
  // A TextDecoder removes a byte order mark, but does not choose the encoding by it.
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.slice(0, 2).join()];
  if (!marked && content.includes(0)) throw new Error("it is neither an image nor text");
  try {
    return new TextDecoder(marked ?? "utf-8", { fatal: true }).decode(content);
  } catch {
    throw new Error(
      `its encoding is not UTF-8; ${/\.csv$/i.test(file.name) ? AS_CSV : "if it is text, save it as UTF-8"}`,
    );
  }
}

/**
 * @param {Attachment} attachment
 * @param {import("../dom.js").Child} [control]
 */
export function attachmentChip({ kind, name, data, size }, control) {
  if (kind === "picture") return element("li", "image", element("img", { src: data, alt: name }), control);
  const length = bytes(size ?? new Blob([data]).size);
  return element("li", {}, element("span", {}, name), element("small", {}, length), control);
}

/**
 * @param {Attachment[]} attachments
 * @param {(rest: Attachment[]) => void} onRemove
 */
export function removableChips(attachments, onRemove) {
  return attachments.map((file) => {
    const remove = () => onRemove(attachments.filter((other) => other !== file));
    return attachmentChip(file, iconButton("close", `Remove ${file.name}`, firstClickOnly(remove)));
  });
}
