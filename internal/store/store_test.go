package store

import (
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/hashicorp/go-hclog"
)

func open(dir string) *Store[int] { return New[int](dir, 3, hclog.NewNullLogger()) }

func TestALaterProcessSeesTheNewestRecords(t *testing.T) {
	dir := t.TempDir()
	first := open(dir)
	for i, key := range []string{"a", "../b", "c", "a", "d", "e"} {
		first.Put(key, i)
	}
	first.Delete("e")
	if got, want := open(dir).All(), map[string]int{"a": 3, "d": 4}; !maps.Equal(got, want) {
		t.Errorf("the records are %v, want %v", got, want)
	}
}

func TestWhatEarlierProcessesLeftIsBounded(t *testing.T) {
	dir := t.TempDir()
	for i := range 20 {
		open(dir).Put(strconv.Itoa(i), i)
	}
	if all := open(dir).All(); len(all) > 4 || all["19"] != 19 {
		t.Errorf("the records are %v", all)
	}
}

func TestADiskThatFailsCostsNothingAndIsRepaired(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "records")
	if err := os.WriteFile(dir, nil, 0o600); err != nil { // a file where the directory should be
		t.Fatal(err)
	}
	s := open(dir)
	s.Put("a", 1)
	if got, _ := s.Get("a"); got != 1 {
		t.Errorf("the record is %d", got)
	}
	for range 2 { // once after the failure, and once after a wipe
		if err := os.RemoveAll(dir); err != nil {
			t.Fatal(err)
		}
		s.Repair()
		if got, _ := open(dir).Get("a"); got != 1 {
			t.Errorf("after a repair the record is %d", got)
		}
	}
}

func TestFormats(t *testing.T) {
	for content, want := range map[string]int{
		`{"version": 1, "key": "a", "value": 7, "later": true}`: 7,
		`{"version": 2, "key": "a", "value": 7}`:                0,
		`{"version": 1, "key": "a", "val`:                       0,
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "ca978112ca1bbdcafac231b39a23dc4d.json"), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, found := open(dir).Get("a"); got != want || found != (want != 0) {
			t.Errorf("%s reads as %d", content, got)
		}
	}
}
