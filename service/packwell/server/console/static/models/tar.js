// Writes a tar archive.

import { sum } from "../common/format.js";

const BLOCK = 512;

const octal = (number, digits) => number.toString(8).padStart(digits, "0");

/** `files` pairs paths with Blobs. The result refers to those, and so reads none into memory. */
export function tar(files) {
  const member = (content, type, name = "") => [
    header(name, content.size, type),
    content,
    new Uint8Array(-content.size & (BLOCK - 1)),
  ];
  // GNU's type L holds the name of the next member, which may then have any length.
  const members = files.flatMap(([path, file]) => [
    ...member(new Blob([path]), "L"),
    ...member(file, "0", "file"),
  ]);
  return new Blob([...members, new Uint8Array(2 * BLOCK)]);
}

function header(name, size, type) {
  const block = new Uint8Array(BLOCK);
  const write = (at, text) => block.set(new TextEncoder().encode(text), at);
  write(0, name);
  write(124, octal(size, 11));
  write(148, `${" ".repeat(8)}${type}`); // The checksum counts its own place as spaces.
  const checksum = sum(block, (byte) => byte);
  write(148, `${octal(checksum, 6)}\0`);
  return block;
}
