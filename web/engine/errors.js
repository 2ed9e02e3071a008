/** `code` is one of the library's statuses, in lower case: "memory", "context" and so on. */
export class IngleError extends Error {
  name = "IngleError";

  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** A size as people read it, such as "1.4 GB". */
export function formatBytes(bytes) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(bytes || 1) / 3)));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}
