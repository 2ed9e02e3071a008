// A database in IndexedDB that has one table, of records with an `id`.

export function outcome(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

export class Table {
  #connection = null;

  constructor(database, name) {
    this.database = database;
    this.name = name;
  }

  /** Records have their own versions. Raising the database's would lock out a tab that is open. */
  async #connect() {
    const request = indexedDB.open(this.database, 1);
    request.onupgradeneeded = () => request.result.createObjectStore(this.name, { keyPath: "id" });
    const database = await outcome(request);
    database.onclose = database.onversionchange = () => {
      database.close();
      this.#connection = null;
    };
    return database;
  }

  async transact(mode, work) {
    const database = await (this.#connection ??= this.#connect()).catch((error) => {
      this.#connection = null;
      throw error;
    });
    const transaction = database.transaction(this.name, mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([work(transaction.objectStore(this.name)), committed]);
    return result;
  }
}
