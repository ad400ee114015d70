// Downloads from the site, with error messages that name the file.

export async function fetchBytes(url) {
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    const reason = cause instanceof TypeError ? "network error" : cause.message;
    throw new Error(`Could not download ${url} (${reason}). Check the connection and try again.`, { cause });
  }
}
