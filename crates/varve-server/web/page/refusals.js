// Says which setting would end one of the server's refusals of this page. The server cannot know that, as a proxy
// between the two may hide the page's address from it.

/** These need no `--allow-host`. */
const ADDRESS_OR_LOCALHOST = /^([\d.]+|\[.*\]|localhost)$/;

/**
 * Gives the server's own words for any other error.
 * @param {{code?: string, message: string}} error
 */
export function explain({ code, message }) {
  const { origin, hostname } = location;
  const allowHost = ADDRESS_OR_LOCALHOST.test(hostname) ? "" : `, and start varve with --allow-host ${hostname}`;
  const passHost =
    "The proxy hides this page's address from the server. Have it pass the Host header on " +
    `(in nginx: proxy_set_header Host $http_host)${allowHost}.`;
  switch (code) {
    case "foreign_origin":
      return `--allow-origin does not cover loading and unloading. ${passHost}`;
    case "origin_not_allowed":
      return `${passHost} Or else start varve with --allow-origin ${origin}.`;
    case "host_not_allowed": {
      // A proxy sends the name by which it knows the server.
      const refused = message.match(/"(.+)"/)?.[1] ?? hostname;
      return refused === hostname
        ? `The server does not answer to this name. Start it with --allow-host ${hostname}.`
        : `${passHost} Or else start varve with --allow-host ${refused} --allow-origin ${origin}.`;
    }
    default:
      return message;
  }
}
