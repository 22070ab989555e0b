// An HTTP server, and a client that opens a connection for each request.
//
// Usage: web serve PORT, or web load URL COUNT.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const goroutines = 256

func main() {
	if os.Args[1] == "serve" {
		log.Fatal(http.ListenAndServe(":"+os.Args[2], http.HandlerFunc(answer)))
	}
	count, err := strconv.ParseInt(os.Args[3], 10, 64)
	if err != nil {
		log.Fatal(err)
	}
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}
	var begun atomic.Int64
	var all sync.WaitGroup
	for range goroutines {
		all.Add(1)
		go func() {
			defer all.Done()
			for number := begun.Add(1); number <= count; number = begun.Add(1) {
				if err := ask(&client, os.Args[2], fmt.Sprint("/", number)); err != nil {
					log.Fatal(err)
				}
			}
		}()
	}
	all.Wait()
}

func answer(writer http.ResponseWriter, request *http.Request) {
	fmt.Fprint(writer, request.URL.Path)
}

// The answer must be to this very request, so that two swapped sockets would show.
func ask(client *http.Client, url, path string) error {
	response, err := client.Get(url + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && string(body) != path {
		return fmt.Errorf("asked for %s, and got %s", path, body)
	}
	return err
}
