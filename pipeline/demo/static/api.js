// The server's API. The server deletes uploads when it stops, so the browser caches each image.

const CACHE_NAME = "reptile";
const imageCache = await caches.open(CACHE_NAME);
const getCacheKey = (digest) => `/pictures/${digest}`; // persisted by earlier releases; do not rename

export const getThumbnailUrl = (digest) => `/thumbnails/${digest}`;

async function postRequest(path, body) {
  const response = await fetch(path, { method: "POST", body }).catch(() => {
    throw new Error("Cannot connect to the server. Restart reptile demo.");
  });
  if (response.ok) return response;
  const { error } = await response.json();
  throw Object.assign(new Error(error), { status: response.status });
}

/** Uploads and caches an image file unmodified, and returns its digest. */
export async function uploadImage(file) {
  const response = await postRequest("/images", file);
  const { digest } = await response.json();
  await imageCache.put(getCacheKey(digest), new Response(file));
  return digest;
}

/** Returns the label of each path, as `predict --support` would read the directory. */
export async function inferLabels(paths) {
  const response = await postRequest("/labels", JSON.stringify(paths));
  return response.json();
}

/** Uploads again those cached images that the server does not have. */
export async function restoreUploads(digests) {
  for (const digest of digests) {
    const cachedImage = await imageCache.match(getCacheKey(digest));
    if (!cachedImage) continue;
    const thumbnail = await fetch(getThumbnailUrl(digest), { method: "HEAD" });
    if (!thumbnail.ok) await postRequest("/images", await cachedImage.blob());
  }
}

/**
 * Registers this tab as a user of the image cache, until it closes. If it is the only one, first
 * deletes the images that are not in `retainedDigests`: another tab's undo stack may need any image.
 */
export async function acquireImageCache(retainedDigests) {
  await navigator.locks.request(CACHE_NAME, { ifAvailable: true }, async (exclusiveLock) => {
    if (exclusiveLock) await pruneImageCache(retainedDigests);
  });
  await new Promise((resolve) => {
    navigator.locks.request(CACHE_NAME, { mode: "shared" }, () => {
      resolve();
      return new Promise(() => {}); // never settles, so the lock is held
    });
  });
}

async function pruneImageCache(retainedDigests) {
  const retained = new Set(retainedDigests);
  for (const { url } of await imageCache.keys()) {
    if (!retained.has(url.split("/").pop())) await imageCache.delete(url);
  }
}

/** Posts the classes and a query digest, and retries once if the server lacks an image. */
export async function postSupportSet(path, classes, query = "") {
  const examples = classes.flatMap((entry) => entry.examples.map((example) => ({ ...example, label: entry.name })));
  const body = JSON.stringify({ examples, query });
  try {
    return await postRequest(path, body);
  } catch (error) {
    if (error.status !== 404) throw error;
    await restoreUploads([query, ...examples.map((example) => example.digest)]);
    return postRequest(path, body);
  }
}
