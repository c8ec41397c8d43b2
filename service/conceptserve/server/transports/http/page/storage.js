// What the tab remembers until it closes: the token, and each model's latest input.

const LARGE = 100_000; // characters
const memory = new Map(); // has everything, since the browser's storage holds only about 5 MB

export const stored = (key) => memory.get(key) ?? attempt(() => JSON.parse(sessionStorage.getItem(key)));

// Returns whether the value will outlast a reload. Earlier large values make room for it.
export function store(key, value) {
  forget(key);
  memory.set(key, value);
  const text = JSON.stringify(value);
  const write = () => {
    sessionStorage.setItem(key, text);
    return true;
  };
  const makeRoom = () => {
    for (const other of Object.keys(sessionStorage).filter((one) => sessionStorage.getItem(one).length > LARGE)) {
      memory.set(other, stored(other));
      sessionStorage.removeItem(other);
    }
    return write();
  };
  return attempt(write) ?? attempt(makeRoom) ?? false;
}

export function forget(key) {
  memory.delete(key);
  attempt(() => sessionStorage.removeItem(key));
}

// The storage may be full, or switched off.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
