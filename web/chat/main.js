import { mountChat } from "./app.js";
import { serverTransport } from "./server.js";

mountChat(document.body, serverTransport(new URL("..", import.meta.url)));
