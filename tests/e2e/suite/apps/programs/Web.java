import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.channels.AsynchronousSocketChannel;
import java.nio.channels.Channels;
import java.nio.file.Files;
import java.nio.file.Path;

/** Serves /tmp/body, or fetches it 200 times, with blocking sockets or with NIO. */
public class Web {
    static final byte[] REQUEST = "GET /body HTTP/1.0\r\n\r\n".getBytes();

    public static void main(String[] arguments) throws Exception {
        switch (arguments[0]) {
            case "blocking" -> serveBlocking(Files.readAllBytes(Path.of("/tmp/body")));
            case "nio" -> serveWithSelector(Files.readAllBytes(Path.of("/tmp/body")));
            default -> {
                long total = 0;
                for (int round = 0; round < 200; round++) {
                    byte[] answer = arguments[0].equals("fetch") ? fetch(arguments[1]) : fetchAsync(arguments[1]);
                    total += answer.length - new String(answer, "ISO-8859-1").indexOf("\r\n\r\n") - 4;
                }
                System.out.println(total);
            }
        }
    }

    static void serveBlocking(byte[] body) throws IOException {
        try (var listener = new ServerSocket(80)) {
            while (true) {
                try (var socket = listener.accept()) {
                    if (socket.getInputStream().read(new byte[4096]) > 0) {
                        socket.getOutputStream().write("HTTP/1.0 200 OK\r\n\r\n".getBytes());
                        socket.getOutputStream().write(body);
                    }
                }
            }
        }
    }

    static void serveWithSelector(byte[] body) throws IOException {
        var server = HttpServer.create(new InetSocketAddress(80), 64);
        server.createContext("/", exchange -> {
            try (exchange) {
                exchange.sendResponseHeaders(200, body.length);
                exchange.getResponseBody().write(body);
            }
        });
        server.start();
    }

    static byte[] fetch(String host) throws IOException {
        try (var socket = new Socket(host, 80)) {
            socket.getOutputStream().write(REQUEST);
            return socket.getInputStream().readAllBytes();
        }
    }

    static byte[] fetchAsync(String host) throws Exception {
        try (var channel = AsynchronousSocketChannel.open()) {
            channel.connect(new InetSocketAddress(host, 80)).get();
            channel.write(ByteBuffer.wrap(REQUEST)).get();
            return Channels.newInputStream(channel).readAllBytes();
        }
    }
}
