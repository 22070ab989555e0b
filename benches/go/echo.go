// The echo server and client of load.rs, and a stream to time.
package main

import (
	"bytes"
	"io"
	"net"
)

const (
	message = 32
	chunk   = 128 << 10
	// What a message starts with tells the server what to do after echoing it.
	again, last, drain = '-', '.', '>'
)

func serveEcho(listener net.Listener) error {
	go answerDatagrams(must(net.ListenPacket("udp", listener.Addr().String())).(*net.UDPConn))
	for {
		go answer(must(listener.Accept()))
	}
}

func answer(connection net.Conn) {
	defer connection.Close()
	for buffer := make([]byte, message); buffer[0] != last; {
		if _, err := io.ReadFull(connection, buffer[:message]); err != nil {
			return
		}
		must(connection.Write(buffer))
		if buffer[0] == drain {
			for buffer, err := make([]byte, chunk), error(nil); err == nil; {
				_, err = connection.Read(buffer)
			}
			return
		}
	}
}

func answerDatagrams(socket *net.UDPConn) {
	for buffer := make([]byte, message); ; {
		if length, client, err := socket.ReadFromUDPAddrPort(buffer); err == nil {
			must(socket.WriteToUDPAddrPort(buffer[:length], client))
		}
	}
}

func ask(connection net.Conn, kind byte) {
	buffer := bytes.Repeat([]byte{kind}, message)
	must(connection.Write(buffer))
	must(io.ReadFull(connection, buffer))
}

func exchange(address string) func() {
	connection := must(net.Dial("tcp", address))
	return func() { ask(connection, again) }
}

func datagram(address string) func() {
	connection := must(net.Dial("udp", address))
	return func() { ask(connection, again) }
}

func reconnect(address string) func() {
	end := make([]byte, 1)
	return func() {
		connection := must(net.Dial("tcp", address))
		ask(connection, last)
		connection.Read(end)
		connection.Close()
	}
}

func stream(address string) func() {
	connection, block := must(net.Dial("tcp", address)), make([]byte, chunk)
	ask(connection, drain)
	return func() { must(connection.Write(block)) }
}
