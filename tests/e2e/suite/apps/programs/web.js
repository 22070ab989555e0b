// Serves /tmp/body from two workers, or fetches it 200 times from the host that is named.
const cluster = require("node:cluster");
const { once } = require("node:events");
const fs = require("node:fs");
const http = require("node:http");

async function fetchAll(host) {
  let total = 0;
  for (let round = 0; round < 200; round++) {
    const [response] = await once(http.get({ host, path: "/body", agent: false }), "response");
    for await (const chunk of response) total += chunk.length;
  }
  console.log(String(total));
}

if (process.argv[2]) {
  fetchAll(process.argv[2]);
} else if (cluster.isPrimary) {
  cluster.fork();
  cluster.fork();
} else {
  const body = fs.readFileSync("/tmp/body");
  http.createServer((_, response) => response.setHeader("Content-Length", body.length).end(body)).listen(80);
}
