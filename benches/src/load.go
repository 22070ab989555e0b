// The echo server and client of load.rs, in Go, and a stream to time.
//
// Usage: load serve ADDRESS, or load exchange|reconnect|stream ADDRESS COUNT.
package main

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"time"
)

const (
	message = 32
	chunk   = 128 << 10
	// What a message starts with tells the server what to do after echoing it.
	again, last, drain = '-', '.', '>'
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func serve(connection net.Conn) {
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

func ask(connection net.Conn, kind byte) {
	buffer := bytes.Repeat([]byte{kind}, message)
	must(connection.Write(buffer))
	must(io.ReadFull(connection, buffer))
}

func main() {
	verb, address := os.Args[1], os.Args[2]
	if verb == "serve" {
		for listener := must(net.Listen("tcp", address)); ; {
			go serve(must(listener.Accept()))
		}
	}
	count := must(strconv.Atoi(os.Args[3]))
	held, block := must(net.Dial("tcp", address)), make([]byte, chunk)
	operations, operation := float64(count), func() { ask(held, again) }
	switch verb {
	case "reconnect":
		operation = func() {
			connection := must(net.Dial("tcp", address))
			ask(connection, last)
			connection.Read(block)
			connection.Close()
		}
	case "stream":
		ask(held, drain)
		operations, operation = operations*chunk*8e-9, func() { must(held.Write(block)) }
	}
	began := time.Now()
	for range count {
		operation()
	}
	fmt.Printf(`{"operations": %g, "rate": %g}`, operations, operations/time.Since(began).Seconds())
}
